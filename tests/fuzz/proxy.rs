//! A TCP proxy that stands between the cluster's drivers, and changes, drops, repeats and reorders their frames.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use fastrand::Rng;
use outboard_proto::{AgentId, FrameKind, Header};
use zerocopy::{FromBytes, IntoBytes};

use crate::input::Input;

const HELLO_BYTES: usize = 256;
/// Where a hello names its sender and its receiver.
const HELLO_NAMES: std::ops::Range<usize> = 16..32;
/// Frames that are kept, to be sent again out of order.
const KEPT_FRAMES: usize = 64;

type Names = [[u8; 8]; 2];

/// Chooses what happens to the frames of one case.
struct FaultChoices {
    input: Input,
    /// About one frame in this many is corrupted.
    one_in: u8,
    /// Chooses where the stream is split, which happens too often to spend the fuzzer's bytes on.
    splits: Rng,
}

/// One direction of a connection.
struct OneWayStream {
    from: TcpStream,
    to: TcpStream,
    has_sent_hello: bool,
    read: Vec<u8>,
    unwritten: Vec<u8>,
    earlier: Vec<(Header, Vec<u8>)>,
}

#[derive(Default)]
pub struct Proxy {
    /// Each listener, with the address of the fabric to which it forwards.
    listeners: Vec<(TcpListener, SocketAddr)>,
    names: Vec<Names>,
    connections: Vec<[OneWayStream; 2]>,
    faults: Option<FaultChoices>,
    /// Whether the next message with a collective's data is dropped.
    pub drops_next_data_frame: bool,
}

/// The id by which a fabric knows a driver. It depends on the address, so behind the proxy each driver has two: its
/// own and the one that its peers use. The proxy translates between them in each hello.
fn name(agent: AgentId, address: SocketAddr) -> [u8; 8] {
    let digest = ring::digest::digest(&ring::digest::SHA256, format!("{}@{address}", agent.0).as_bytes());
    *digest.as_ref().first_chunk().unwrap()
}

impl Proxy {
    /// A proxy for these fabrics, and the address to use in place of each.
    pub fn new(fabrics: &[(AgentId, SocketAddr)]) -> (Self, Vec<SocketAddr>) {
        loop {
            let (mut proxy, mut addresses) = (Self::default(), Vec::new());
            for &(agent, fabric) in fabrics {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
                listener.set_nonblocking(true).unwrap();
                addresses.push(listener.local_addr().unwrap());
                proxy.names.push([name(agent, fabric), name(agent, listener.local_addr().unwrap())]);
                proxy.listeners.push((listener, fabric));
            }
            // When two drivers connect to each other at once, the connection of the lower id is kept. Try other
            // ports until the translated ids give both sides the same answer.
            let wins = |a: &Names, b: &Names| u64::from_le_bytes(a[0]) < u64::from_le_bytes(b[1]);
            if proxy.names.iter().all(|a| proxy.names.iter().all(|b| a == b || wins(a, b) != wins(b, a))) {
                return (proxy, addresses);
            }
        }
    }

    /// Corrupts frames as `input` chooses, until [`Self::reset`].
    pub fn inject_faults(&mut self, mut input: Input) {
        let (one_in, splits) = (input.in_range(2..=40), Rng::with_seed(input.in_range(0..=255)));
        self.faults = Some(FaultChoices { input, one_in, splits });
    }

    /// Stops corrupting, and closes the connections, whose streams may have lost their framing. They are closed with
    /// TCP resets, so that thousands of cases leave no ports in TIME_WAIT.
    pub fn reset(&mut self) {
        if self.faults.take().is_none() {
            return;
        }
        for flow in self.connections.drain(..).flatten() {
            rustix::net::sockopt::set_socket_linger(&flow.from, Some(Default::default())).ok();
        }
    }

    /// Forwards what has arrived. Returns whether there was anything.
    pub fn poll(&mut self) -> bool {
        for (listener, fabric) in &self.listeners {
            let Ok((caller, _)) = listener.accept() else { continue };
            let ends = [caller, TcpStream::connect(fabric).unwrap()];
            self.connections.push([0, 1].map(|side| {
                let [from, to] = [side, 1 - side].map(|side| ends[side].try_clone().unwrap());
                from.set_nonblocking(true).and_then(|()| from.set_nodelay(true)).unwrap();
                OneWayStream {
                    from,
                    to,
                    has_sent_hello: false,
                    read: vec![],
                    unwritten: vec![],
                    earlier: vec![],
                }
            }));
        }
        let (mut moved, faults, drops_data) = (false, &mut self.faults, &mut self.drops_next_data_frame);
        self.connections.retain_mut(|flows| {
            flows.iter_mut().all(|flow| flow.poll(&self.names, faults, drops_data, &mut moved))
        });
        moved
    }
}

impl OneWayStream {
    /// Returns false once the sender has closed the connection.
    fn poll(
        &mut self,
        names: &[Names],
        faults: &mut Option<FaultChoices>,
        drops_data: &mut bool,
        moved: &mut bool,
    ) -> bool {
        let before = self.read.len();
        let is_open =
            self.from.read_to_end(&mut self.read).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        *moved |= self.read.len() > before;
        if !self.has_sent_hello && self.read.len() >= HELLO_BYTES {
            for name in self.read[HELLO_NAMES].as_chunks_mut().0 {
                if let Some(both) = names.iter().find(|both| both.contains(name)) {
                    *name = both[usize::from(both[0] == *name)];
                }
            }
            self.unwritten.extend(self.read.drain(..HELLO_BYTES));
            self.has_sent_hello = true;
        }
        while self.has_sent_hello
            && let Ok((header, rest)) = Header::read_from_prefix(&self.read)
            && let Some(payload) = rest.get(..header.payload_bytes()).map(<[u8]>::to_vec)
        {
            self.read.drain(..size_of::<Header>() + payload.len());
            let is_data =
                matches!(FrameKind::from_repr(header.kind), Some(FrameKind::Eager | FrameKind::ClearedData));
            match faults {
                _ if is_data && std::mem::take(drops_data) => {}
                Some(faults) => self.queue_with_faults(faults, header, payload),
                None => self.queue(&header, &payload),
            }
        }
        if !self.unwritten.is_empty() {
            // Frames arrive split anywhere.
            let all = self.unwritten.len();
            let most = faults.as_mut().map_or(all, |faults| faults.splits.usize(1..=4 * all).min(all));
            self.unwritten.drain(..self.to.write(&self.unwritten[..most]).unwrap_or(0));
            *moved = true;
        }
        is_open
    }

    fn queue(&mut self, header: &Header, payload: &[u8]) {
        self.unwritten.extend(header.as_bytes());
        self.unwritten.extend_from_slice(payload);
    }

    fn queue_with_faults(&mut self, faults: &mut FaultChoices, mut header: Header, mut payload: Vec<u8>) {
        let input = &mut faults.input;
        if self.earlier.len() < KEPT_FRAMES {
            self.earlier.push((header, payload.clone()));
        }
        // Control messages are rare and have the most to decode, so more of them are corrupted.
        let is_control = header.kind == FrameKind::Control as u8;
        if !input.one_in(if is_control { faults.one_in.min(4) } else { faults.one_in }) {
            return self.queue(&header, &payload);
        }
        if input.one_in(2) {
            self.queue(&header, &payload);
            (header, payload) = input.choose(&self.earlier);
        }
        match input.in_range(0..=9) {
            0 => {}
            1 => return,
            2 => header.kind = input.in_range(0..=11),
            3 => header.credits = input.in_range(0..=u8::MAX),
            4 => header.bytes = input.number() % 5000,
            5 => {
                payload = vec![0; input.in_range(0..=39)];
                input.fill(&mut payload);
                header.kind =
                    input.choose(&[FrameKind::Control, FrameKind::Control, FrameKind::Survey]) as u8;
                (header.tag, header.bytes) = (input.in_range(0..=3), payload.len() as u32);
            }
            6 | 7 if is_control => input.corrupt(&mut payload),
            _ => input.corrupt(header.as_mut_bytes()),
        }
        // The payload usually gets the length that the header now gives, so that the frame reaches the engine.
        if !input.one_in(16) {
            payload.resize(header.payload_bytes().min(1 << 16), 0);
        }
        self.queue(&header, &payload);
    }
}
