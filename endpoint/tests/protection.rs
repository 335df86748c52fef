//! Which endpoints a key works through.

use tagwire::{Builder, Endpoint, Error, Key, Rights};

use crate::common::LONG;

#[allow(dead_code, reason = "each test uses a part")]
mod common;

/// Whether a read and a write under `key` succeed through an endpoint of `target`.
fn access(target: Builder, key: Key) -> [bool; 2] {
    let (target, origin) = (target.open().unwrap(), builder().open().unwrap());
    let peer = origin.insert(&target.address()).unwrap();
    [tagwire::Context::read, tagwire::Context::write].map(|transfer| {
        transfer(&origin, peer, key, 0, vec![0; 8], 0).unwrap();
        let result = origin.wait(LONG).unwrap().result;
        assert!(matches!(result, Ok(_) | Err(Error::AccessDenied(_))), "{result:?}");
        result.is_ok()
    })
}

fn builder() -> Builder {
    Endpoint::builder().device(tagwire::Device::emulated())
}

#[test]
fn a_key_works_only_in_its_domain_and_within_the_endpoints_rights() {
    let [own, other] = [(); 2].map(|()| builder().within(&builder().protection_domain().unwrap()));
    let region = own.expose(vec![0; 8], Rights::ReadWrite, 0).unwrap();
    let cases = [
        (own.clone(), [true, true]),
        (other, [false, false]),
        (builder(), [false, false]),
        (own.clone().remote_rights(Some(Rights::Read)), [true, false]),
        (own.clone().remote_rights(Some(Rights::Write)), [false, true]),
        (own.remote_rights(None), [false, false]),
    ];
    for (target, expected) in cases {
        assert_eq!(access(target.clone(), region.key()), expected, "{target:?}");
    }
}
