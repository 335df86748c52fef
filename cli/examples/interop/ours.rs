//! Our end, on the driver crate.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tagwire_driver::{
    CompletionQueue, Data, Destination, Nic, QueuePair, Remote, RemoteKey, Rights, SharedQueue,
    SharedQueueShape, TagList,
};
use tagwire_hal::{DmaBuffer, PciAddress, Vfio};
use tagwire_ring::codes::header_op;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome, Payload, Route, Stage};
use tagwire_ring::tag_header::{Headers, RendezvousHeader, TagHeader};
use tagwire_ring::wqe::{ListAction, Operation, RemoteSegment, Request};
use zerocopy::IntoBytes;

use crate::{BUFFER, Card, End, Message, Order, PSNS, REGION};

/// Few enough that slots are reused.
const TAGS: u16 = 7;
const PLAIN: usize = 0;
const SENDER: usize = 1;
const RECEIVER: usize = 2;
const LIMIT: Duration = Duration::from_secs(120);

/// Fields drop in order: queue pairs, then what they use.
pub struct Ours {
    pairs: [QueuePair<Vfio, ()>; 3],
    list: TagList<Vfio>,
    buffers: SharedQueue<Vfio, BUFFER>,
    tagged: SharedQueue<Vfio, BUFFER>,
    cq: CompletionQueue<Vfio>,
    key: RemoteKey<Vfio>,
    region: DmaBuffer<Vfio>,
    nic: Arc<Nic<Vfio>>,
    peer: Card,
    /// What came while a request's completion was awaited.
    arrivals: VecDeque<Outcome>,
    appended: u16,
    unexpected: u16,
}

impl Ours {
    pub fn connect(address: PciAddress, peer: Card) -> Result<Self> {
        let nic = Nic::open(Vfio::open(address)?)?;
        let region = DmaBuffer::new(nic.device(), REGION)?;
        let key = RemoteKey::new(&nic, region.iova(), REGION, Rights::ReadWrite)?;
        let cq = CompletionQueue::new(&nic, 511)?;
        let shape = |tags| SharedQueueShape { buffers: 64, tags };
        let (buffers, tagged) =
            (SharedQueue::new(&cq, shape(0))?, SharedQueue::new(&cq, shape(TAGS))?);
        let list = TagList::new(&cq, &tagged)?;
        let pair = |shared, blocks, qpn| -> Result<_> {
            let mut pair = QueuePair::reliable(&cq, shared, blocks)?;
            pair.connect(&Remote {
                address: Destination { lid: peer.lid, gid: [0; 16] },
                qpn,
                mtu: nic.port().mtu,
                log_reads_served: 0,
                our_psn: Psn::new(PSNS[0]),
                its_psn: Psn::new(PSNS[1]),
            })?;
            Ok(pair)
        };
        let pairs = [
            pair(&buffers, 16, peer.plain)?,
            pair(&buffers, 16, peer.receiver)?,
            pair(&tagged, 0, peer.sender)?,
        ];
        let (arrivals, appended, unexpected) = Default::default();
        Ok(Self {
            pairs,
            list,
            buffers,
            tagged,
            cq,
            key,
            region,
            nic,
            peer,
            arrivals,
            appended,
            unexpected,
        })
    }

    pub fn card(&self) -> Card {
        Card {
            lid: self.nic.port().address.lid,
            plain: self.pairs[PLAIN].number(),
            sender: self.pairs[SENDER].number(),
            receiver: self.pairs[RECEIVER].number(),
            region: self.region.iova(),
            key: self.key.value(),
        }
    }

    fn poll(&mut self) -> Result<Outcome> {
        let began = Instant::now();
        loop {
            if let Some(raw) = self.cq.poll() {
                ensure!(raw.error().is_none(), "a completion failed: {:?}", Cqe::parse(&raw));
                return Ok(Cqe::parse(&raw)?.outcome);
            }
            ensure!(began.elapsed() < LIMIT, "nothing completed");
            self.nic.serve()?;
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn arrival(&mut self) -> Result<Outcome> {
        self.arrivals.pop_front().map_or_else(|| self.poll(), Ok)
    }

    /// Runs a request with `header` and the region's first `len` bytes, inline if they fit.
    fn run(&mut self, pair: usize, operation: Operation, header: &[u8], len: usize) -> Result<()> {
        let is_short = header.len() + len <= Data::MAX_INLINE;
        let inlines = is_short && !matches!(operation, Operation::Read(_));
        let mut inline = vec![0; if inlines { len } else { 0 }];
        self.region.span().read(0, &mut inline);
        let pointer = (!inlines).then(|| self.nic.segment(self.region.iova(), len));
        let request = Request { operation, signalled: true, fenced: false };
        self.pairs[pair].post(&request, Data { header, inline: &inline, pointer }, ());
        self.pairs[pair].ring();
        loop {
            match self.poll()? {
                Outcome::Sent { counter, .. } => {
                    self.pairs[pair].ended_by(counter)?;
                    self.pairs[pair].retire();
                    return Ok(());
                }
                other => self.arrivals.push_back(other),
            }
        }
    }

    /// The next message that lands in an ordinary buffer.
    fn receive(&mut self) -> Result<(Vec<u8>, Option<u32>, Route)> {
        let outcome = self.arrival()?;
        let Outcome::Received { counter, payload: Payload { len, immediate }, route } = outcome
        else {
            bail!("a buffer was due, and this came: {outcome:?}");
        };
        let queue = if route == Route::Plain { &mut self.buffers } else { &mut self.tagged };
        queue.check(counter, len)?;
        let mut bytes = vec![0; len as usize];
        queue.buffer(counter).read(0, &mut bytes);
        queue.give_back(counter);
        Ok((bytes, immediate, route))
    }

    fn list(&mut self, tag: u64) -> Result<()> {
        self.appended += 1;
        let (next, mask) = (self.appended % (TAGS + 1), !0xff);
        let buffer = self.nic.segment(self.region.iova(), REGION);
        let append = ListAction::Append { next, tag: tag & mask, mask };
        self.list.post(append, self.unexpected, Some(buffer));
        // Its answer shows that the entry is in the list.
        self.list.post(ListAction::Sync, self.unexpected, None);
        self.list.ring();
        match self.arrival()? {
            Outcome::ListDone { op, unexpected, .. } if unexpected == self.unexpected => {
                Ok(self.list.done(op)?)
            }
            other => bail!("the list answered {other:?}"),
        }
    }

    fn matched(&mut self, message: Message) -> Result<()> {
        let listed = (self.appended - 1) % (TAGS + 1);
        let mut stage = || match self.arrival()? {
            Outcome::Matched { slot, stage } if slot == listed => Ok(stage),
            other => bail!("a match in slot {listed} was due, and this came: {other:?}"),
        };
        let (header, landed) = match stage()? {
            Stage::Whole(header, payload) => (header, Stage::Landed(payload)),
            Stage::Consumed(header) => (header, stage()?),
            other => bail!("the match began with {other:?}"),
        };
        let payload = Payload { len: message.len as u32, immediate: None };
        ensure!(landed == Stage::Landed(payload), "the match ended with {landed:?}");
        check_header(header, message)
    }

    fn unexpected(&mut self, message: Message) -> Result<()> {
        let (mut bytes, _, route) = self.receive()?;
        ensure!(route == Route::Unexpected, "it came as {route:?}");
        self.unexpected += 1;
        match Headers::parse(&bytes)? {
            Headers::Eager(header) => {
                self.region.span().write(0, &bytes[size_of::<TagHeader>()..]);
                check_header(header, message)
            }
            Headers::Rendezvous(header, source) => {
                let read = RemoteSegment::new(source.address.get(), source.key.get());
                self.run(SENDER, Operation::Read(read), &[], source.len.get() as usize)?;
                bytes[0] = header_op::FIN;
                self.run(SENDER, Operation::Send(None), &bytes, 0)?;
                check_header(header, message)
            }
            other => bail!("it has the headers {other:?}"),
        }
    }
}

fn check_header(header: TagHeader, Message { tag, .. }: Message) -> Result<()> {
    ensure!(header == TagHeader::new(header.opcode, tag as u32, tag), "its header is {header:?}");
    Ok(())
}

fn filled(Message { tag, len }: Message) -> Vec<u8> {
    let mut bytes: Vec<_> =
        (0..len).map(|at| ((at + tag as u8 as usize) % 251 + 1) as u8).collect();
    bytes.resize(REGION, 0);
    bytes
}

impl End for Ours {
    fn obey(&mut self, order: Order, message: Message) -> Result<()> {
        let Message { tag, len } = message;
        let header = |opcode| TagHeader::new(opcode, tag as u32, tag);
        let immediate = (len % 2 == 1).then_some(tag as u32);
        let theirs = RemoteSegment::new(self.peer.region, self.peer.key);
        match order {
            Order::Fill => self.region.span().write(0, &filled(message)),
            Order::Check => {
                let mut bytes = vec![0; REGION];
                self.region.span().read(0, &mut bytes);
                ensure!(bytes == filled(message), "the bytes are wrong");
            }
            Order::Send => self.run(PLAIN, Operation::Send(immediate), &[], len)?,
            Order::Receive => {
                let (bytes, came_with, route) = self.receive()?;
                let came = (bytes.len(), came_with, route);
                ensure!(came == (len, immediate, Route::Plain), "this came: {came:?}");
                self.region.span().write(0, &bytes);
            }
            Order::Write => self.run(PLAIN, Operation::Write(theirs), &[], len)?,
            Order::Read => self.run(PLAIN, Operation::Read(theirs), &[], len)?,
            Order::List => self.list(tag)?,
            Order::Eager => {
                self.run(SENDER, Operation::Send(None), header(header_op::EAGER).as_bytes(), len)?;
            }
            Order::Rendezvous => {
                let (address, key) = (self.region.iova().into(), self.key.value().into());
                let source = RendezvousHeader { address, key, len: (len as u32).into() };
                let request = [header(header_op::RNDV).as_bytes(), source.as_bytes()].concat();
                self.run(SENDER, Operation::Send(None), &request, 0)?;
            }
            Order::Matched => self.matched(message)?,
            Order::Unexpected => self.unexpected(message)?,
            Order::Fin => {
                let reply = Headers::parse(&self.receive()?.0)?;
                ensure!(reply == Headers::Fin(header(header_op::FIN)), "this came: {reply:?}");
            }
        }
        Ok(())
    }
}
