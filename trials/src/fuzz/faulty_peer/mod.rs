//! An endpoint against a peer that says anything, while it serves an honest one.

mod impostor;
mod speech;

use std::time::Duration;

use fastrand::Rng;
use tagwire::{Address, Endpoint, Error, Header, Key, Peer, Request, Selector};

use self::impostor::Impostor;
use super::script::Script;
use crate::World;
use crate::traffic::any_setup;

const VICTIM: usize = 0;
const MAX_ACTIONS: usize = 32;
const SIZES: [usize; 8] = [0, 8, 100, 4096, 8192, 8193, 8300, 20_000];

/// The victim makes some call that concerns the impostor. Any may be refused.
fn call(
    peer: Peer,
    world: &mut World,
    requests: &mut Vec<Request>,
    script: &mut Script<'_>,
) -> Option<()> {
    let (tag, len, registered) = (script.number() % 8, script.pick(&SIZES), script.flag());
    let selectors = [Selector::tag(tag).from(peer), Selector::tag(tag), Selector::untagged()];
    let selector = script.pick(&selectors);
    let header = script.pick(&[
        Header::tag(tag),
        Header::tag(tag).data(1),
        Header::untagged().synchronous(),
    ]);
    let contents = World::contents(tag, len);
    let mut post = |start: &mut dyn FnMut(&Endpoint, _, _) -> _| {
        world.post(VICTIM, contents, registered, start).ok()
    };
    match script.below(32) {
        31 => world.endpoints[VICTIM].disconnect(peer).ok()?,
        30 => world.endpoints[VICTIM].reconnect(peer).ok()?,
        29 => world.endpoints[VICTIM].remove(peer).ok()?,
        call if call % 8 <= 2 => {
            requests.push(world.receive(VICTIM, selector, len, registered).ok()?.1)
        }
        call if call % 8 <= 4 => {
            post(&mut |victim, buffer, token| victim.send(peer, header, buffer, token))?.1
        }
        call if call % 8 == 5 => {
            post(&mut |victim, buffer, token| victim.read(peer, Key::from(tag), 0, buffer, token))?
                .1
        }
        call if call % 8 == 6 => world.endpoints[VICTIM].cancel(requests.pop()?),
        _ => drop(world.endpoints[VICTIM].claim(selector)),
    }
    Some(())
}

/// Checks that a message passes on the victim's other connection, which is to itself.
fn check_the_honest_connection(world: &mut World, tag: u64, len: usize) {
    let own = world.peer(VICTIM, VICTIM);
    let (received, _) = world.receive(VICTIM, Selector::tag(tag).from(own), len, false).unwrap();
    let sent = world.send(VICTIM, own, tag, len, false).unwrap();
    let record = world.finish(received);
    assert!(
        record.result.is_ok() && record.bytes == World::contents(tag, len),
        "{:?}",
        record.result
    );
    world.finish(sent).result.as_ref().unwrap();
}

/// Handshakes and messages of any content, among the victim's own calls. Gives how many were heard.
///
/// The victim's NIC keeps working, its other connection notices nothing, no buffer is overrun, no
/// key opens more than its message or outlives its send, and
/// once the impostor is dead every operation completes exactly once.
pub fn faulty_peer(input: &[u8]) -> usize {
    let mut script = Script(input);
    let seed = script.byte().into();
    let (mut rng, mut world) = (Rng::with_seed(seed), World::new(seed));
    let (config, builder) = any_setup(&mut rng);
    // With one connection, the impostor and the honest peer evict each other.
    let connections = if seed % 8 == 7 { 1 } else { 8 };
    let builder = builder.connect_timeout(Duration::from_secs(2)).connections(connections);
    world.add(config, builder).map_err(|(error, _)| error).expect("a sound NIC opens");
    world.endpoints[VICTIM].probe(Selector::any().from(world.peer(VICTIM, VICTIM))).unwrap();
    let mut impostor = Impostor::new(&world).expect("a sound NIC opens");
    let address = Address::from_bytes(&impostor.address(0)).expect("the layout of an address");
    let peer = |world: &World| world.endpoints[VICTIM].insert(&address).expect("one subnet");
    let settle = |world: &mut World, impostor: &mut Impostor| {
        (0..8).take_while(|_| (world.turn(), impostor.listen()).0).for_each(drop);
    };
    settle(&mut world, &mut impostor);
    if seed % 4 > 0 {
        impostor.say_hello(&mut Script(&[]));
        settle(&mut world, &mut impostor);
    }

    let mut requests = Vec::new();
    for _ in 0..MAX_ACTIONS {
        if script.is_over() {
            break;
        }
        let action = script.byte();
        match action % 16 {
            0..=6 => impostor.say(&mut script),
            7..=10 => _ = call(peer(&world), &mut world, &mut requests, &mut script),
            11 => impostor.say_hello(&mut script),
            12 => world.simulation.pass(Duration::from_millis(script.pick(&[0, 300, 1100]))),
            13 => impostor.scribble(&mut world, &mut script),
            14 if action >= 0x80 => impostor.trespass(&mut script),
            _ => {}
        }
        if action % 16 >= 14 || action < 0xa0 {
            settle(&mut world, &mut impostor);
        }
    }
    settle(&mut world, &mut impostor);
    impostor.trespass(&mut Script(&[(seed / 4) as u8; 4]));
    settle(&mut world, &mut impostor);
    assert!(!impostor.has_read_too_much(), "a key has opened more than its message");
    impostor.vanish();
    check_the_honest_connection(&mut world, 100, [100, 9000][seed as usize / 4 % 2]);
    let results = world.close();
    assert!(matches!(results[..], [Ok(()) | Err(Error::Undelivered(_))]), "{results:?}");
    impostor.heard()
}
