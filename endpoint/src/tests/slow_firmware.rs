//! Peers come and go at an endpoint whose firmware takes 5 ms for each command, as a card's may.

use std::time::Duration;

use tagwire_emulator::Config;
use tagwire_hal::Device;

use super::{World, bytes, config};
use crate::{Endpoint, Rights, Selector};

const COMMAND: Duration = Duration::from_millis(5);
const SERVER: usize = 0;
const REGULAR: usize = 1;
const VISITORS: std::ops::Range<usize> = 2..6;

struct Server {
    world: World,
    /// Whether the server's application polls, or leaves everything to its helper.
    polls: bool,
    rounds: u64,
}

impl Server {
    fn now(&self) -> Duration {
        self.world.endpoints[SERVER].host().nic.device().now()
    }

    fn turn(&mut self) {
        let before = self.now();
        match self.polls {
            true => self.world.poll(SERVER),
            false => self.world.nodes[SERVER].make_progress(),
        }
        assert!(self.now() - before < COMMAND / 10, "the server waited for firmware");
        (REGULAR..VISITORS.end).for_each(|who| self.world.poll(who));
    }

    /// The regular peer sends long messages until `done`. Each needs the server's answer.
    fn serve_until(&mut self, mut done: impl FnMut(&World) -> bool) {
        while !done(&self.world) {
            let (began, endpoints) = (self.now(), &self.world.endpoints);
            endpoints[SERVER].receive(Selector::tag(1), vec![0; 9000], 0).unwrap();
            endpoints[REGULAR]
                .send(self.world.peer(REGULAR, SERVER), 1, bytes(0, 9000), 0)
                .unwrap();
            while self.world.completions[REGULAR].pop().map(|it| it.result.unwrap()).is_none() {
                self.turn();
                assert!(self.rounds == 0 || self.now() - began < COMMAND, "a message was held up");
            }
            self.rounds += 1;
            assert!(self.rounds < 50_000, "what was waited for never happened");
        }
    }
}

#[test]
fn making_and_ending_connections_holds_up_no_poll_and_no_other_peer() {
    for polls in [true, false] {
        let mut world = World::new(1);
        let slow = config(|nic| nic.faults = "slow-command=100%/5ms".parse().unwrap());
        world.add(slow, Endpoint::builder()).unwrap();
        (REGULAR..VISITORS.end)
            .for_each(|_| world.add(Config::default(), Endpoint::builder()).unwrap());
        let region = world.endpoints[SERVER].expose(vec![7; 8], Rights::Read).unwrap();
        let mut server = Server { world, polls, rounds: 0 };
        server.serve_until(|world| world.endpoints[SERVER].stats().connections == 1);

        let (began, rounds) = (server.now(), server.rounds);
        for who in VISITORS {
            let (visitor, peer) = (&server.world.endpoints[who], server.world.peer(who, SERVER));
            visitor.read(peer, region.key(), 0, vec![0; 8], 0).unwrap();
        }
        server.serve_until(|world| { VISITORS }.all(|who| !world.completions[who].is_empty()));
        VISITORS
            .for_each(|who| assert_eq!(server.world.completions[who][0].bytes().unwrap(), [7; 8]));
        VISITORS.for_each(|who| server.world.endpoints[who].begin_close());
        server.serve_until(|world| {
            VISITORS.for_each(|who| _ = world.endpoints[who].advance_close());
            world.endpoints[SERVER].stats().associations == 1
        });
        // Each visitor takes at least four commands to connect, four for its read, and five to end.
        assert!(server.now() - began >= COMMAND * 13 * VISITORS.len() as u32);
        assert!(server.rounds - rounds > 100, "{} rounds", server.rounds - rounds);
        drop(region);
        server.world.finish("slow firmware");
    }
}
