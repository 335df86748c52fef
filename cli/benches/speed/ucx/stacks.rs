//! The two stacks, each with a sender on one NIC and a receiver on the other.
//!
//! Both are given plain memory, and the same again for each message, so that their caches have it.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::time::Duration;

use anyhow::{Result, ensure};
use tagwire::{Buffer, Endpoint, Header, MAX_INJECT, Offload, Peer, Selector};

const LONGEST: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Sender,
    Receiver,
}

pub trait Stack {
    /// Makes the next message, with a new tag.
    fn prepare(&mut self, len: usize);
    fn post(&mut self, side: Side);
    fn poll(&mut self, side: Side);
    /// It grows with each poll that finds something.
    fn events(&self, side: Side) -> u64;
    /// Whether the message has completed at both ends.
    fn has_finished(&self) -> bool;
    fn is_intact(&self) -> bool;
    /// Whether that took the revocation of a key.
    fn has_revoked_a_key(&self) -> bool;
}

fn stamp(message: &mut [u8], tag: u64) {
    let last = message.len() - 8;
    [0, last].into_iter().for_each(|at| message[at..][..8].copy_from_slice(&tag.to_ne_bytes()));
}

fn is_stamped(message: &[u8], tag: u64) -> bool {
    message.starts_with(&tag.to_ne_bytes()) && message.ends_with(&tag.to_ne_bytes())
}

/// Each array is by [`Side`].
pub struct Tagwire {
    endpoints: [Endpoint; 2],
    buffers: [Option<Buffer>; 2],
    completions: [u64; 2],
    receiver: Peer,
    tag: u64,
    keys_before: u64,
}

impl Tagwire {
    pub fn open(offload: bool) -> Result<Self> {
        let offload = if offload { Offload::Auto } else { Offload::Off };
        let open = |function: &str| {
            anyhow::Ok(Endpoint::builder().device(function.parse()?).offload(offload).open()?)
        };
        let endpoints = [open("01:00.0")?, open("02:00.0")?];
        let receiver = endpoints[0].insert(&endpoints[1].address())?;
        endpoints[0].send(receiver, 0, vec![], 0)?;
        endpoints[1].receive(Selector::tag(0), vec![], 0)?;
        for endpoint in &endpoints {
            ensure!(endpoint.wait(Duration::from_secs(60)).is_some(), "the two did not connect");
        }
        // What the helper did would go uncounted.
        endpoints.iter().for_each(|endpoint| endpoint.set_background_progress(false));
        let buffers = [(); 2].map(|()| Some(vec![0; LONGEST].into()));
        Ok(Self { endpoints, buffers, completions: [0; 2], receiver, tag: 0, keys_before: 0 })
    }
}

impl Drop for Tagwire {
    /// Each has to answer the other's disconnect.
    fn drop(&mut self) {
        self.endpoints.iter().for_each(|endpoint| endpoint.set_background_progress(true));
    }
}

impl Stack for Tagwire {
    fn prepare(&mut self, len: usize) {
        self.tag += 1;
        self.buffers.iter_mut().flatten().for_each(|buffer| buffer.resize(len));
        self.buffers[0].iter_mut().for_each(|message| stamp(message, self.tag));
        self.keys_before = self.endpoints[0].stats().sent_rendezvous;
    }

    fn post(&mut self, side: Side) {
        let (endpoint, buffer) = (&self.endpoints[side as usize], &mut self.buffers[side as usize]);
        match (side, buffer) {
            (Side::Sender, Some(message)) if message.len() <= MAX_INJECT => {
                endpoint.inject(self.receiver, self.tag, message).unwrap();
            }
            // UCX's sends too are over once they have been copied.
            (Side::Sender, message) => {
                let header = Header::tag(self.tag).buffered();
                endpoint.send(self.receiver, header, message.take().unwrap(), 0).unwrap();
            }
            (Side::Receiver, room) => {
                endpoint.receive(Selector::tag(self.tag), room.take().unwrap(), 0).unwrap();
            }
        }
    }

    fn poll(&mut self, side: Side) {
        if let Some(done) = self.endpoints[side as usize].poll() {
            assert!(done.result.is_ok());
            self.buffers[side as usize] = Some(done.buffer);
            self.completions[side as usize] += 1;
        }
    }

    fn events(&self, side: Side) -> u64 {
        self.completions[side as usize] + self.endpoints[side as usize].stats().nic_completions
    }

    fn has_finished(&self) -> bool {
        self.buffers.iter().all(Option::is_some)
    }

    fn is_intact(&self) -> bool {
        self.buffers[1].as_ref().is_some_and(|message| is_stamped(message, self.tag))
    }

    fn has_revoked_a_key(&self) -> bool {
        self.endpoints[0].stats().sent_rendezvous > self.keys_before
    }
}

type Post = unsafe extern "C" fn(*mut u8, usize, u64);

/// The calls of `tests/guest/suites/ucx_tags.c`. Each array is by [`Side`].
pub struct Ucx {
    post: [Post; 2],
    progress: unsafe extern "C" fn(usize) -> u32,
    unfinished: unsafe extern "C" fn() -> i32,
    buffers: [Vec<u8>; 2],
    events: [u64; 2],
    len: usize,
    tag: u64,
}

/// # Safety
/// `T` is the type of the function with that `name`, in a `library` that is open.
unsafe fn function<T>(library: *mut c_void, name: &CStr) -> Result<T> {
    // SAFETY: as the caller promises.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        ensure!(!address.is_null(), "there is no function {name:?}");
        Ok(std::mem::transmute_copy(&address))
    }
}

impl Ucx {
    pub fn open(offload: bool) -> Result<Self> {
        // SAFETY: the library is ours, and defines its functions so.
        unsafe {
            let library =
                libc::dlopen(c"/mnt/ucx_tags".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
            ensure!(!library.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
            function::<unsafe extern "C" fn(bool)>(library, c"tags_open")?(offload);
            Ok(Self {
                post: [function(library, c"tags_send")?, function(library, c"tags_receive")?],
                progress: function(library, c"tags_progress")?,
                unfinished: function(library, c"tags_unfinished")?,
                buffers: [(); 2].map(|()| vec![0; LONGEST]),
                events: [0; 2],
                len: 0,
                tag: 0,
            })
        }
    }
}

impl Stack for Ucx {
    fn prepare(&mut self, len: usize) {
        (self.len, self.tag) = (len, self.tag + 1);
        stamp(&mut self.buffers[0][..len], self.tag);
    }

    fn post(&mut self, side: Side) {
        let start = self.buffers[side as usize].as_mut_ptr();
        // SAFETY: the buffer is left alone until the message has finished.
        unsafe { self.post[side as usize](start, self.len, self.tag) }
    }

    fn poll(&mut self, side: Side) {
        // SAFETY: it is open, and has both sides.
        self.events[side as usize] += u64::from(unsafe { (self.progress)(side as usize) });
    }

    fn events(&self, side: Side) -> u64 {
        self.events[side as usize]
    }

    fn has_finished(&self) -> bool {
        // SAFETY: it only reads a count.
        unsafe { (self.unfinished)() == 0 }
    }

    fn is_intact(&self) -> bool {
        is_stamped(&self.buffers[1][..self.len], self.tag)
    }

    fn has_revoked_a_key(&self) -> bool {
        false
    }
}
