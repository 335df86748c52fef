//! An endpoint in a process that forks, takes signals and is suspended.
//!
//! It has no harness, so that it forks with no other test's threads running.

#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tagwire::{Address, Builder, Device, Endpoint, Error, Peer, PeerFailure, Rights, Selector};

const LONG: Duration = Duration::from_secs(60);

struct Child {
    pid: libc::pid_t,
    line: UnixStream,
}

impl Child {
    /// Forks. The child runs `body`, with a line to its parent.
    fn start(body: impl FnOnce(&mut UnixStream)) -> Self {
        let (line, mut theirs) = UnixStream::pair().unwrap();
        line.set_read_timeout(Some(LONG)).unwrap();
        // SAFETY: the only other threads are the library's, which allows for forks.
        match unsafe { libc::fork() } {
            0 => {
                drop(line);
                let run = std::panic::AssertUnwindSafe(|| body(&mut theirs));
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(std::panic::catch_unwind(run).is_err().into()) }
            }
            // The parent keeps what the body owns.
            pid => (std::mem::forget(body), Self { pid, line }).1,
        }
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: the child has not been reaped, so the number is still its own.
        assert_eq!(unsafe { libc::kill(self.pid, signal) }, 0);
    }

    fn wait(&self, options: libc::c_int) -> libc::c_int {
        let mut status = 0;
        // SAFETY: the status is ours to write.
        assert_eq!(unsafe { libc::waitpid(self.pid, &raw mut status, options) }, self.pid);
        status
    }

    fn stop(&self) {
        self.signal(libc::SIGSTOP);
        self.wait(libc::WUNTRACED);
    }
}

fn builder() -> Builder {
    Endpoint::builder().device(Device::emulated())
}

fn nod(line: &mut UnixStream) {
    line.write_all(&[0]).unwrap();
}

fn await_nod(line: &mut UnixStream) {
    line.read_exact(&mut [0]).unwrap();
}

fn read_address(line: &mut UnixStream) -> Address {
    let mut bytes = [0; Address::LEN];
    line.read_exact(&mut bytes).unwrap();
    Address::from_bytes(&bytes).unwrap()
}

fn meet(endpoint: &Endpoint, line: &mut UnixStream) -> Peer {
    line.write_all(&endpoint.address().to_bytes()).unwrap();
    endpoint.insert(&read_address(line)).unwrap()
}

/// Sends a long message to `peer`, and receives one from it.
fn swap(endpoint: &Endpoint, peer: Peer) {
    endpoint.receive(Selector::tag(1).from(peer), vec![0; 100_000], 0).unwrap();
    endpoint.send(peer, 1, vec![7; 100_000], 0).unwrap();
    (0..2).for_each(|_| assert!(endpoint.wait(LONG).unwrap().bytes().unwrap() == [7; 100_000]));
}

fn a_signal_that_the_program_blocks_is_left_for_it() {
    let mut child = Child::start(|line| {
        let endpoint = builder().open().unwrap();
        endpoint.listen("0").unwrap();
        // It accepts and says nothing, so the lookup keeps its thread.
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let _lookup = tagwire::Lookup::start(silent.local_addr().unwrap().into(), None);
        // SAFETY: the set is plain integers.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigaddset(&raw mut set, libc::SIGTERM);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
            nod(line);
            await_nod(line);
            assert_eq!(libc::sigwaitinfo(&raw const set, std::ptr::null_mut()), libc::SIGTERM);
        }
    });
    await_nod(&mut child.line);
    child.signal(libc::SIGTERM);
    nod(&mut child.line);
    assert_eq!(child.wait(0), 0);
}

fn a_child_drops_what_it_inherits_and_talks_to_its_parent() {
    let endpoint = builder().open().unwrap();
    let own = endpoint.insert(&endpoint.address()).unwrap();
    // Enough calls to earn the lock's bias, which the child's thread must not inherit.
    (0..300).for_each(|_| swap(&endpoint, own));
    let mut registered = endpoint.allocate(8).unwrap();
    registered.fill(3);
    let region = endpoint.expose(vec![5; 8], Rights::Read).unwrap();
    let pending = endpoint.receive_async(Selector::tag(2), vec![0; 8]).unwrap();
    let mut inherited = Some((endpoint.share(), endpoint, registered, region, pending));

    let mut child = Child::start(|line| {
        let (context, endpoint, registered, region, pending) = inherited.take().unwrap();
        assert_eq!(*registered, [3; 8]);
        let refusals = [
            endpoint.inject(own, 2, &[]).unwrap_err(),
            endpoint.send(own, 2, vec![], 0).unwrap_err().error,
            endpoint.receive(Selector::any(), vec![], 0).unwrap_err().error,
            endpoint.allocate(8).unwrap_err(),
        ];
        assert!(refusals.iter().all(|error| error.to_string().contains("open a new one")));
        let new = builder().open().unwrap();
        drop((context, registered, region, pending));
        endpoint.close().unwrap();
        swap(&new, meet(&new, line));
        new.close().unwrap();
    });
    let (_, endpoint, registered, region, _pending) = inherited.unwrap();
    swap(&endpoint, meet(&endpoint, &mut child.line));
    assert_eq!(child.wait(0), 0);

    endpoint.read(own, region.key(), 0, registered, 0).unwrap();
    assert_eq!(endpoint.wait(LONG).unwrap().bytes().unwrap(), [5; 8]);
    assert_eq!(endpoint.stats().posted_receives, 1);
    swap(&endpoint, own);
}

fn a_child_neither_keeps_its_parents_port_nor_closes_it() {
    let mut server = Child::start(|line| {
        let mut endpoint = Some(builder().open().unwrap());
        let name = endpoint.as_ref().unwrap().listen("127.0.2.1:0").unwrap();
        assert_eq!(Child::start(|_| drop(endpoint.take())).wait(0), 0);
        // The grandchild lives until the test closes the line.
        Child::start(|_| {
            line.write_all(&Address::from(name).to_bytes()).unwrap();
            _ = line.read(&mut [0]);
        });
        std::thread::sleep(LONG);
    });
    let (name, endpoint) = (read_address(&mut server.line), builder().open().unwrap());
    endpoint.insert(&name).unwrap();
    server.signal(libc::SIGKILL);
    server.wait(0);
    endpoint.listen(&name.to_string()).unwrap();
}

fn a_killed_peer_is_dead_although_its_child_lives() {
    let mut child = Child::start(|line| {
        let endpoint = builder().open().unwrap();
        swap(&endpoint, meet(&endpoint, line));
        // The grandchild lives until the test closes the line.
        let _grandchild = Child::start(|_| _ = line.read(&mut [0]));
        nod(line);
        std::thread::sleep(LONG);
    });
    let endpoint = builder().open().unwrap();
    let peer = meet(&endpoint, &mut child.line);
    swap(&endpoint, peer);
    await_nod(&mut child.line);
    endpoint.receive(Selector::any().from(peer), vec![], 0).unwrap();
    child.signal(libc::SIGKILL);
    child.wait(0);
    let result = endpoint.wait(LONG).expect("the death was never noticed").result;
    assert!(matches!(result, Err(Error::Peer { cause: PeerFailure::Lost, .. })), "{result:?}");
}

fn a_suspension_during_first_contact_counts_towards_no_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let mut callee = Child::start(|line| {
        let endpoint = builder().open().unwrap();
        line.write_all(&endpoint.address().to_bytes()).unwrap();
        endpoint.receive(Selector::any(), vec![], 0).unwrap();
        endpoint.wait(LONG).unwrap().result.unwrap();
        await_nod(line);
    });
    let address = read_address(&mut callee.line);
    callee.stop();
    let mut caller = Child::start(|line| {
        let endpoint = builder().connect_timeout(TIMEOUT).open().unwrap();
        endpoint.send(endpoint.insert(&address).unwrap(), 0, vec![], 0).unwrap();
        nod(line);
        endpoint.wait(TIMEOUT).expect("the wait counted the suspension").result.unwrap();
    });
    await_nod(&mut caller.line);
    caller.stop();
    std::thread::sleep(TIMEOUT + Duration::from_millis(500));
    caller.signal(libc::SIGCONT);
    std::thread::sleep(Duration::from_millis(300));
    callee.signal(libc::SIGCONT);
    let status = caller.wait(0);
    callee.signal(libc::SIGKILL);
    callee.wait(0);
    assert_eq!(status, 0);
}

macro_rules! run {
    ($($case:ident,)*) => {$(
        $case();
        println!("test {} ... ok", stringify!($case));
    )*};
}

fn main() {
    run! {
        a_signal_that_the_program_blocks_is_left_for_it,
        a_child_drops_what_it_inherits_and_talks_to_its_parent,
        a_child_neither_keeps_its_parents_port_nor_closes_it,
        a_killed_peer_is_dead_although_its_child_lives,
        a_suspension_during_first_contact_counts_towards_no_timeout,
    }
}
