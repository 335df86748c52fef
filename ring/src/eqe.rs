//! Event queue entries.

use crate::codes::event;
use crate::ifc::{
    cmd_inter_comp_event, comp_event, cq_error, eqe, pages_req_event, port_state_change_event,
    qp_events,
};
use crate::{Field, Malformed};

/// The size of an entry.
pub const BYTES: usize = eqe::BYTES;

/// Something that the NIC tells the host of its own accord.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The armed completion queue of this number has an entry.
    Completion(u32),
    /// A completion queue has failed.
    CqError {
        /// The queue.
        cqn: u32,
        /// One of [`crate::codes::cq_error`].
        syndrome: u8,
    },
    /// The commands in these slots have ended, a bit for each.
    Commands(u32),
    /// Firmware wants pages, or has some to spare.
    Pages {
        /// Firmware's number for the function that they are for.
        function: u16,
        /// How many it wants. It is negative for spare ones.
        count: i32,
    },
    /// The port changed, in the way that the subtype says.
    Port(u8),
    /// This failed queue pair will take no more buffers from its shared queue.
    LastWqe(u32),
    /// A queue pair failed, with no work request to report it on.
    QpError {
        /// The event type, which says why.
        kind: u8,
        /// The queue pair.
        qpn: u32,
    },
    /// The shared receive queue of this number has fewer buffers than its limit.
    BelowLimit(u32),
    /// A shared receive queue has failed. The event type tells a plain one from an XRQ.
    SharedQueueError(u8),
}

impl Event {
    /// Whether the host may take an entry, in a lap whose ownership bit is `owner`.
    pub fn is_ready(last_byte: u8, owner: bool) -> bool {
        last_byte & 1 == owner.into()
    }

    /// Parses a copy of an entry.
    pub fn parse(bytes: &[u8; BYTES]) -> Result<Self, Malformed> {
        let data = eqe::EVENT_DATA.of(bytes);
        let number = qp_events::QPN_RQN_SQN.get32(data);
        Ok(match eqe::EVENT_TYPE.get(bytes) as u8 {
            event::COMP => Self::Completion(comp_event::CQ_NUMBER.get32(data)),
            event::CQ_ERROR => Self::CqError {
                cqn: cq_error::CQN.get32(data),
                syndrome: cq_error::SYNDROME.get(data) as u8,
            },
            event::PAGE_REQUEST => Self::Pages {
                function: pages_req_event::FUNCTION_ID.get(data) as u16,
                count: pages_req_event::NUM_PAGES.get32(data).cast_signed(),
            },
            event::CMD => {
                Self::Commands(cmd_inter_comp_event::COMMAND_COMPLETION_VECTOR.get32(data))
            }
            event::SRQ_RQ_LIMIT => Self::BelowLimit(number),
            event::PORT_CHANGE => Self::Port(eqe::EVENT_SUB_TYPE.get(bytes) as u8),
            event::SRQ_LAST_WQE => Self::LastWqe(number),
            kind @ (event::WQ_CATAS_ERROR | event::WQ_INVAL_REQ_ERROR | event::WQ_ACCESS_ERROR) => {
                Self::QpError { kind, qpn: number }
            }
            kind @ (event::SRQ_CATAS_ERROR | event::XRQ_ERROR) => Self::SharedQueueError(kind),
            other => return Err(Malformed::value("an event's type", other)),
        })
    }

    /// The event's type.
    pub fn kind(&self) -> u8 {
        match *self {
            Self::Completion(_) => event::COMP,
            Self::CqError { .. } => event::CQ_ERROR,
            Self::Pages { .. } => event::PAGE_REQUEST,
            Self::Commands(_) => event::CMD,
            Self::BelowLimit(_) => event::SRQ_RQ_LIMIT,
            Self::Port(_) => event::PORT_CHANGE,
            Self::LastWqe(_) => event::SRQ_LAST_WQE,
            Self::QpError { kind, .. } | Self::SharedQueueError(kind) => kind,
        }
    }

    /// The entry's bytes.
    pub fn encode(&self, owner: bool) -> [u8; BYTES] {
        let mut bytes = [0; BYTES];
        eqe::EVENT_TYPE.set(&mut bytes, self.kind());
        eqe::OWNER.set(&mut bytes, owner);
        let mut data = |field: Field, value| field.within(eqe::EVENT_DATA).set(&mut bytes, value);
        match *self {
            Self::Completion(cqn) => data(comp_event::CQ_NUMBER, cqn),
            Self::CqError { cqn, syndrome } => {
                data(cq_error::CQN, cqn);
                data(cq_error::SYNDROME, syndrome.into());
            }
            Self::Pages { function, count } => {
                data(pages_req_event::FUNCTION_ID, function.into());
                data(pages_req_event::NUM_PAGES, count.cast_unsigned());
            }
            Self::Commands(slots) => data(cmd_inter_comp_event::COMMAND_COMPLETION_VECTOR, slots),
            Self::Port(subtype) => {
                data(port_state_change_event::PORT_NUM, 1);
                eqe::EVENT_SUB_TYPE.set(&mut bytes, subtype);
            }
            Self::LastWqe(number)
            | Self::BelowLimit(number)
            | Self::QpError { qpn: number, .. } => data(qp_events::QPN_RQN_SQN, number),
            Self::SharedQueueError(_) => {}
        }
        bytes
    }
}
