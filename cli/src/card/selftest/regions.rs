//! Regions that peers may only read, which the host's kernel must pin the right way.

#![allow(unsafe_code)]

use anyhow::{Context, Result};
use rustix::mm::{MprotectFlags, mprotect};
use tagwire::{Buffer, Device, Endpoint, Rights};
use tagwire_hal::Pages;

use super::{LIMIT, Observation, judged};

/// Exposes two pages, of which the second is fresh and is filled only afterwards.
pub(super) fn run(device: &Device) -> Result<Observation> {
    let page = rustix::param::page_size();
    // They are dropped last, when nothing can reach them.
    let memories = [Pages::zeroed(2 * page)?, Pages::zeroed(2 * page)?];
    let endpoint = Endpoint::builder().device(device.clone()).open()?;
    let itself = endpoint.insert(&endpoint.address())?;
    let (early, late) = (vec![1; page], vec![2; page]);
    for (memory, is_protected) in memories.iter().zip([false, true]) {
        memory.span().write(0, &early);
        let start = memory.span().start().as_ptr();
        if is_protected {
            // SAFETY: the page is ours, and is not written again.
            unsafe { mprotect(start.cast(), page, MprotectFlags::READ) }?;
        }
        // SAFETY: the pages outlive the region, and only it touches them from here on.
        let buffer = unsafe { Buffer::from_raw_parts(start, 2 * page) };
        let mut region = endpoint.expose(buffer, Rights::Read)?;
        region.write(page, &late);
        endpoint.read(itself, region.key(), 0, vec![0; 2 * page], 0)?;
        let done = endpoint.wait(LIMIT).context("a READ did not complete")?;
        if done.bytes()? != [&early[..], &late].concat() {
            return judged(
                false,
                "a READ missed what was written after the region was exposed".into(),
            );
        }
    }
    endpoint.close()?;
    judged(true, "READs see later writes, and pages that cannot be written".into())
}
