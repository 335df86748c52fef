//! Random traffic of every kind between the endpoints of a world.

mod check;
mod counters;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use fastrand::Rng;
use tagwire::{
    Builder, Endpoint, Error, Header, Key, MAX_INJECT, Offload, Region, Request, Rights, Selector,
};
use tagwire_emulator::{Config, Race};

pub(crate) use self::check::conclude;
use self::counters::Counters;
use crate::World;

/// The low bits of a tag are its class, which receives choose by. The rest is the message's number.
const CLASS_BITS: u32 = 8;
/// Inline, one packet, several packets, the longest eager, and fragments or rendezvous.
const SIZES: [usize; 9] = [0, 8, 8, 100, 1000, 5000, 8192, 9000, 20_000];
/// Long enough to be mapped for one operation.
const PINNED: usize = 270_000;
/// A region has this much to be read, and then as much for each WRITE.
const SLOT: usize = 10_000;
const WRITE_SLOTS: usize = 3;

struct Message {
    from: usize,
    to: usize,
    tag: u64,
    len: usize,
    data: Option<u64>,
    /// An inject has none.
    token: Option<u64>,
    /// Whether its success says that it has arrived. If not, it may fail later, as an inject does.
    is_acknowledged: bool,
    /// Whether it goes eagerly, if there is credit.
    is_short: bool,
    /// How often its sender had lifted any failure of its receiver by then.
    era: usize,
}

#[derive(Clone, Copy)]
struct Wish {
    source: Option<usize>,
    class: Option<u64>,
}

impl Wish {
    fn fits(self, message: &Message) -> bool {
        self.source.is_none_or(|source| source == message.from)
            && self.class.is_none_or(|class| class == message.tag % (1 << CLASS_BITS))
    }
}

struct Receive {
    owner: usize,
    wish: Wish,
    token: u64,
    /// A claim has none.
    request: Option<Request>,
    cancelled: bool,
}

struct Transfer {
    owner: usize,
    target: usize,
    token: u64,
    /// A READ has slot 0.
    slot: usize,
    len: usize,
    allowed: bool,
}

struct Flush {
    owner: usize,
    target: usize,
    token: u64,
    /// The operations that it has to wait for.
    earlier: Vec<u64>,
}

pub(crate) struct Traffic {
    /// With the slots that have been written.
    regions: Vec<Option<(Region, usize)>>,
    counters: Counters,
    pub(crate) world: World,
    rng: Rng,
    messages: Vec<Message>,
    receives: Vec<Receive>,
    transfers: Vec<Transfer>,
    flushes: Vec<Flush>,
    /// Calls that were not accepted: who made each, whom it concerned, and why.
    refusals: Vec<(usize, Option<usize>, Error)>,
    /// How often the first of each pair has reconnected or removed the second.
    eras: HashMap<(usize, usize), usize>,
    /// Pairs of which the first has disconnected, or has removed, the second.
    disconnected: HashSet<(usize, usize)>,
    removed: HashSet<(usize, usize)>,
}

/// A NIC and an endpoint of any make, whose counters start just below their wraps.
pub(crate) fn any_setup(rng: &mut Rng) -> (Config, Builder) {
    let mut config = Config::default();
    config.tags = [0, 1, 4, 127][rng.usize(..4)];
    config.race = [Race::ParkNewEntries, Race::SuspendWholeList][rng.usize(..2)];
    config.origin = rng.u32(1..=8).wrapping_neg();
    let builder = Endpoint::builder()
        .offload([Offload::Auto, Offload::Always][rng.usize(..2)])
        .unexpected_budget([0, 60_000, 1 << 20, 1 << 20][rng.usize(..4)])
        // A command that hangs stops every host for a minute, as they share a thread.
        .connect_timeout(Duration::from_secs(150))
        .connections([1, 2, 3, 8][rng.usize(..4)]);
    (config, builder)
}

impl Traffic {
    pub(crate) fn new(world: World, rng: Rng) -> Self {
        world.endpoints.iter().for_each(|endpoint| endpoint.watch_peers(0));
        let regions = world.endpoints.iter().map(|_| None).collect();
        let (messages, receives, transfers, refusals, eras, disconnected, removed) =
            Default::default();
        Self {
            regions,
            counters: Counters::default(),
            flushes: Vec::new(),
            world,
            rng,
            messages,
            receives,
            transfers,
            refusals,
            eras,
            disconnected,
            removed,
        }
    }

    /// Takes in the endpoints that the world has gained.
    pub(crate) fn welcome(&mut self) {
        self.world.endpoints[self.regions.len()..].iter().for_each(|new| new.watch_peers(0));
        self.regions.resize_with(self.world.endpoints.len(), || None);
    }

    /// How often peers have been disconnected, and reconnected or removed.
    pub(crate) fn partings(&self) -> usize {
        self.disconnected.len() + self.eras.values().sum::<usize>()
    }

    /// Whether either has disconnected the other.
    fn is_cut(&self, one: usize, other: usize) -> bool {
        [(one, other), (other, one)].iter().any(|pair| self.disconnected.contains(pair))
    }

    pub(crate) fn operations(&self) -> usize {
        self.messages.len()
            + self.receives.len()
            + self.transfers.len()
            + self.counters.additions().len()
    }

    /// Any endpoint, but more often an early one, so that some connections are busy.
    fn anyone(&mut self) -> usize {
        let count = self.world.endpoints.len();
        let among = self.rng.usize(count.min(2)..=count);
        self.rng.usize(..among)
    }

    fn any_size(&mut self) -> usize {
        if self.rng.u8(..60) == 0 { PINNED } else { SIZES[self.rng.usize(..SIZES.len())] }
    }

    fn accepted<T>(
        &mut self,
        who: usize,
        other: Option<usize>,
        call: Result<T, Error>,
    ) -> Option<T> {
        call.map_err(|error| self.refusals.push((who, other, error))).ok()
    }

    fn send(&mut self) -> Option<()> {
        let (from, to, len) = (self.anyone(), self.anyone(), self.any_size());
        let id = self.messages.len() as u64;
        let (tag, data) = (id << CLASS_BITS | self.rng.u64(..3), self.rng.bool().then_some(!id));
        let header = data.map_or(Header::tag(tag), |data| Header::tag(tag).wide_data(data));
        let (peer, contents) = (self.world.peer(from, to), World::contents(id, len));
        let [is_synchronous, is_buffered, has_more] =
            [8, 3, 6].map(|one_in| self.rng.u8(..one_in) == 0);
        let header = if is_buffered { header.buffered() } else { header };
        let header = if has_more { header.more() } else { header };
        let call = if len <= MAX_INJECT && !is_synchronous && self.rng.bool() {
            self.world.endpoints[from].inject(peer, header, contents).map(|()| None)
        } else {
            let header = if is_synchronous { header.synchronous() } else { header };
            let header = if self.rng.u8(..8) == 0 { header.confirmed() } else { header };
            let send =
                |endpoint: &Endpoint, buffer, token| endpoint.send(peer, header, buffer, token);
            self.world.post(from, contents, self.rng.bool(), send).map(|(token, ())| Some(token))
        };
        let token = self.accepted(from, Some(to), call)?;
        let (is_short, era) =
            (len <= 8192 && !is_synchronous, *self.eras.entry((from, to)).or_default());
        let is_acknowledged = token.is_some() && (is_synchronous || !is_buffered);
        self.messages.push(Message {
            from,
            to,
            tag,
            len,
            data,
            token,
            is_acknowledged,
            is_short,
            era,
        });
        Some(())
    }

    fn any_wish(&mut self) -> Wish {
        let (source, class) = (self.anyone(), self.rng.u64(..3));
        Wish { source: self.rng.bool().then_some(source), class: self.rng.bool().then_some(class) }
    }

    fn selector(&self, owner: usize, wish: Wish) -> Selector {
        let of_class = |class| Selector::tag(class).ignore(u64::MAX << CLASS_BITS);
        let selector = wish.class.map_or(Selector::any(), of_class);
        wish.source.map_or(selector, |source| selector.from(self.world.peer(owner, source)))
    }

    fn receive(&mut self) -> Option<()> {
        let (owner, wish, registered) = (self.anyone(), self.any_wish(), self.rng.bool());
        let capacity = self.any_size().max(self.any_size());
        self.post_receive(owner, wish, capacity, registered)
    }

    fn post_receive(
        &mut self,
        owner: usize,
        wish: Wish,
        capacity: usize,
        registered: bool,
    ) -> Option<()> {
        let call = self.world.receive(owner, self.selector(owner, wish), capacity, registered);
        let (token, request) = self.accepted(owner, wish.source, call)?;
        self.receives.push(Receive {
            owner,
            wish,
            token,
            request: Some(request),
            cancelled: false,
        });
        Some(())
    }

    fn claim(&mut self) -> Option<()> {
        let (owner, wish) = (self.anyone(), self.any_wish());
        let call = self.world.endpoints[owner].claim(self.selector(owner, wish));
        let claim = self.accepted(owner, wish.source, call)??;
        let room = vec![0; claim.envelope().len.min(PINNED)];
        let receive = |_: &Endpoint, buffer, token| {
            claim.receive(buffer, token);
            Ok(())
        };
        let (token, ()) = self.world.post(owner, &room, false, receive).ok()?;
        self.receives.push(Receive { owner, wish, token, request: None, cancelled: false });
        Some(())
    }

    fn cancel(&mut self) -> Option<()> {
        let receive = self.rng.choice(&mut self.receives)?;
        self.world.endpoints[receive.owner].cancel(receive.request?);
        receive.cancelled = true;
        Some(())
    }

    fn transfer(&mut self) -> Option<()> {
        let (owner, target, len) = (self.anyone(), self.anyone(), self.any_size().min(SLOT));
        if self.regions[target].is_none() {
            let memory = World::contents(target as u64, (1 + WRITE_SLOTS) * SLOT).to_vec();
            let call = self.world.endpoints[target].expose(memory, Rights::ReadWrite);
            let region = self.accepted(target, None, call.map_err(Error::from))?;
            self.regions[target] = Some((region, 0));
        }
        let (region, written) = self.regions[target].as_mut()?;
        let slot = if *written < WRITE_SLOTS && self.rng.bool() { *written + 1 } else { 0 };
        *written = slot.max(*written);
        let allowed = len == 0 || self.rng.u8(..6) > 0;
        let key = Key::from(u64::from(region.key()) ^ if allowed { 0 } else { 0x80 });
        let (peer, offset) = (self.world.peer(owner, target), (slot * SLOT) as u64);
        let start = |endpoint: &Endpoint, buffer, token| match slot {
            0 => endpoint.read(peer, key, offset, buffer, token),
            _ => endpoint.write(peer, key, offset, buffer, token),
        };
        let call = self.world.post(owner, World::contents(999, len), self.rng.bool(), start);
        let (token, ()) = self.accepted(owner, Some(target), call)?;
        self.transfers.push(Transfer { owner, target, token, slot, len, allowed });
        Some(())
    }

    fn add(&mut self) -> Option<()> {
        let (owner, target, is_loop) = (self.anyone(), self.anyone(), self.rng.bool());
        let call = self.counters.add(&mut self.world, owner, target, is_loop);
        self.accepted(owner, Some(target), call)
    }

    fn fence(&mut self) -> Option<()> {
        let pair @ (owner, target) = (self.anyone(), self.anyone());
        let peer = self.world.peer(owner, target);
        if self.rng.bool() {
            return self.accepted(owner, Some(target), self.world.endpoints[owner].fence(peer));
        }
        let flush = |endpoint: &Endpoint, _, token| Ok(endpoint.flush(peer, token)?);
        let call = self.world.post(owner, &[], false, flush);
        let (token, ()) = self.accepted(owner, Some(target), call)?;
        let earlier = self.outgoing().filter(|it| it.0 == pair).map(|it| it.1).collect();
        self.flushes.push(Flush { owner, target, token, earlier });
        Some(())
    }

    /// Each operation on a peer that has a completion: from whom to whom, and its token.
    fn outgoing(&self) -> impl Iterator<Item = ((usize, usize), u64)> {
        (self.messages.iter().filter_map(|it| Some(((it.from, it.to), it.token?))))
            .chain(self.transfers.iter().map(|it| ((it.owner, it.target), it.token)))
            .chain(self.counters.additions().iter().map(|it| ((it.owner, it.target), it.token)))
            .chain(self.flushes.iter().map(|it| ((it.owner, it.target), it.token)))
    }

    /// One endpoint removes or reconnects another, or if it `may_cut` disconnects it.
    fn part(&mut self, may_cut: bool) -> Option<()> {
        let pair @ (who, other) = (self.anyone(), self.anyone());
        let (endpoint, peer) = (&self.world.endpoints[who], self.world.peer(who, other));
        let call = match self.rng.u8(..4) {
            0 if may_cut => {
                let call = (self.disconnected.insert(pair), endpoint.disconnect(peer)).1;
                return self.accepted(who, Some(other), call);
            }
            0 | 1 => (self.removed.insert(pair), endpoint.remove(peer)).1,
            _ => endpoint.reconnect(peer),
        };
        *self.eras.entry(pair).or_default() += 1;
        self.accepted(who, Some(other), call)
    }

    /// Time enough for peers to be forgotten, and for handshakes to be repeated.
    fn doze(&mut self) -> Option<()> {
        for _ in 0..self.rng.u8(..8) {
            self.world.simulation.pass(Duration::from_millis(600));
            self.world.turn();
        }
        Some(())
    }

    fn poll(&mut self) -> Option<()> {
        let who = self.anyone();
        self.world.poll(who).then_some(())
    }

    fn dawdle(&mut self) -> Option<()> {
        self.world.simulation.pass(Duration::from_millis(self.rng.u64(..90)));
        Some(())
    }

    /// Makes `calls` calls. Each seed has its own mix, so that any party can be far ahead.
    pub(crate) fn interleave(&mut self, calls: usize) {
        type Action = fn(&mut Traffic) -> Option<()>;
        let actions: [(Action, usize); _] = [
            (Self::send, 10),
            (Self::receive, 10),
            (Self::claim, 1),
            (Self::cancel, 2),
            (Self::transfer, 2),
            (Self::add, 3),
            (Self::poll, 12),
            (|this| this.world.turn().then_some(()), 8),
            (Self::dawdle, 4),
        ];
        let mut deck = Vec::new();
        for (action, most) in actions {
            deck.extend(std::iter::repeat_n(action, self.rng.usize(most.div_ceil(4)..=most)));
        }
        let seldom: [Action; _] =
            [|this| this.part(false), |this| this.part(true), Self::doze, Self::fence];
        deck.extend(seldom.into_iter().filter(|_| self.rng.bool()));
        for _ in 0..calls {
            deck[self.rng.usize(..deck.len())](self);
        }
    }

    /// Posts a receive for every message that could be left.
    pub(crate) fn take_the_rest(&mut self) {
        for id in 0..self.messages.len() {
            let Message { to, len, .. } = self.messages[id];
            self.post_receive(to, Wish { source: None, class: None }, len, false);
        }
    }

    /// Runs until every send, transfer and waiting inject has ended, and says whether that came.
    pub(crate) fn finish_sending(&mut self) -> bool {
        let tokens = Vec::from_iter(self.outgoing().map(|(_, token)| token));
        self.world.run_until(|world| {
            tokens.iter().all(|&token| world.record(token).is_some())
                && world.endpoints.iter().all(|endpoint| endpoint.stats().unfinished_sends == 0)
        })
    }

    pub(crate) fn revoke_regions(&mut self) -> Vec<Option<Vec<u8>>> {
        self.counters.revoke();
        let revoke = |(region, _): (Region, _)| region.revoke().into_vec();
        self.regions.iter_mut().map(|region| region.take().map(revoke)).collect()
    }
}
