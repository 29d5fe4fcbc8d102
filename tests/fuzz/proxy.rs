//! Stands between the rig's own drivers, and changes, drops, repeats and reorders their frames.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use fastrand::Rng;
use outboard_proto::{Header, Kind, NodeId};
use zerocopy::{FromBytes, IntoBytes};

use crate::mutate::{interesting, mutate};

const HELLO_BYTES: usize = 256;
/// Where a hello names its sender and its receiver.
const HELLO_NAMES: std::ops::Range<usize> = 16..32;
/// Frames that are kept, to be sent again out of their turn.
const KEPT_FRAMES: usize = 64;

type Names = [[u8; 8]; 2];

/// One way of a connection.
struct Flow {
    from: TcpStream,
    to: TcpStream,
    has_greeted: bool,
    read: Vec<u8>,
    unwritten: Vec<u8>,
    earlier: Vec<(Header, Vec<u8>)>,
}

#[derive(Default)]
pub struct Proxy {
    /// With the fabric that each stands for.
    listeners: Vec<(TcpListener, SocketAddr)>,
    names: Vec<Names>,
    connections: Vec<[Flow; 2]>,
    /// One frame in this many is meddled with.
    meddler: Option<(Rng, u32)>,
    /// Whether the next message with a collective's data is dropped.
    pub loses_data_once: bool,
}

/// A fabric's name for a node depends on its address, so each driver has two: its own, and the one that its peers use.
fn name(node: NodeId, address: SocketAddr) -> [u8; 8] {
    let digest = ring::digest::digest(&ring::digest::SHA256, format!("{}@{address}", node.0).as_bytes());
    *digest.as_ref().first_chunk().unwrap()
}

impl Proxy {
    /// A proxy for these fabrics, and the address to use in place of each.
    pub fn new(fabrics: &[(NodeId, SocketAddr)]) -> (Self, Vec<SocketAddr>) {
        loop {
            let (mut proxy, mut addresses) = (Self::default(), Vec::new());
            for &(node, fabric) in fabrics {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
                listener.set_nonblocking(true).unwrap();
                addresses.push(listener.local_addr().unwrap());
                proxy.names.push([name(node, fabric), name(node, listener.local_addr().unwrap())]);
                proxy.listeners.push((listener, fabric));
            }
            // When two dial at once the lower name wins, and both must see it the same way.
            let wins = |a: &Names, b: &Names| u64::from_le_bytes(a[0]) < u64::from_le_bytes(b[1]);
            if proxy.names.iter().all(|a| proxy.names.iter().all(|b| a == b || wins(a, b) != wins(b, a))) {
                return (proxy, addresses);
            }
        }
    }

    pub fn meddle(&mut self, meddler: Option<(Rng, u32)>) {
        self.meddler = meddler;
    }

    /// Stops meddling, and cuts what it may have left out of step: with resets, so that thousands of cases leave no ports
    /// waiting.
    pub fn reset(&mut self) {
        if self.meddler.take().is_none() {
            return;
        }
        for flow in self.connections.drain(..).flatten() {
            rustix::net::sockopt::set_socket_linger(&flow.from, Some(Default::default())).ok();
        }
    }

    /// True if anything moved.
    pub fn turn(&mut self) -> bool {
        for (listener, fabric) in &self.listeners {
            let Ok((caller, _)) = listener.accept() else { continue };
            let ends = [caller, TcpStream::connect(fabric).unwrap()];
            self.connections.push([0, 1].map(|side| {
                let [from, to] = [side, 1 - side].map(|side| ends[side].try_clone().unwrap());
                from.set_nonblocking(true).and_then(|()| from.set_nodelay(true)).unwrap();
                Flow { from, to, has_greeted: false, read: vec![], unwritten: vec![], earlier: vec![] }
            }));
        }
        let (mut moved, meddler, loses) = (false, &mut self.meddler, &mut self.loses_data_once);
        self.connections.retain_mut(|flows| {
            flows.iter_mut().all(|flow| flow.turn(&self.names, meddler, loses, &mut moved))
        });
        moved
    }
}

impl Flow {
    /// False once it has ended.
    fn turn(
        &mut self,
        names: &[Names],
        meddler: &mut Option<(Rng, u32)>,
        loses: &mut bool,
        moved: &mut bool,
    ) -> bool {
        let before = self.read.len();
        let is_open =
            self.from.read_to_end(&mut self.read).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        *moved |= self.read.len() > before;
        if !self.has_greeted && self.read.len() >= HELLO_BYTES {
            for name in self.read[HELLO_NAMES].as_chunks_mut().0 {
                if let Some(both) = names.iter().find(|both| both.contains(name)) {
                    *name = both[usize::from(both[0] == *name)];
                }
            }
            self.unwritten.extend(self.read.drain(..HELLO_BYTES));
            self.has_greeted = true;
        }
        while self.has_greeted
            && let Ok((header, rest)) = Header::read_from_prefix(&self.read)
            && let Some(payload) = rest.get(..header.payload_bytes()).map(<[u8]>::to_vec)
        {
            self.read.drain(..size_of::<Header>() + payload.len());
            let is_data = matches!(Kind::from_repr(header.kind), Some(Kind::Eager | Kind::Granted));
            match meddler {
                _ if is_data && std::mem::take(loses) => {}
                Some((rng, one_in)) => self.meddle(rng, *one_in, header, payload),
                None => self.queue(&header, &payload),
            }
        }
        if !self.unwritten.is_empty() {
            // Frames arrive split anywhere.
            let all = self.unwritten.len();
            let most = meddler.as_mut().map_or(all, |(rng, _)| rng.usize(1..=4 * all).min(all));
            self.unwritten.drain(..self.to.write(&self.unwritten[..most]).unwrap_or(0));
            *moved = true;
        }
        is_open
    }

    fn queue(&mut self, header: &Header, payload: &[u8]) {
        self.unwritten.extend(header.as_bytes());
        self.unwritten.extend_from_slice(payload);
    }

    fn meddle(&mut self, rng: &mut Rng, one_in: u32, mut header: Header, mut payload: Vec<u8>) {
        if self.earlier.len() < KEPT_FRAMES {
            self.earlier.push((header, payload.clone()));
        }
        // Control messages are few, and have the most to decode.
        let is_control = header.kind == Kind::Control as u8;
        if rng.u32(..if is_control { one_in.min(4) } else { one_in }) != 0 {
            return self.queue(&header, &payload);
        }
        if rng.bool() {
            self.queue(&header, &payload);
            (header, payload) = rng.choice(&self.earlier).unwrap().clone();
        }
        match rng.u8(..10) {
            0 => return,
            1 => {}
            2 => header.kind = rng.u8(..12),
            3 => header.credits = interesting(rng) as u8,
            4 => header.bytes = interesting(rng) as u32 % 5000,
            5 => {
                // Encoded messages are mostly small numbers.
                payload = (0..rng.usize(..40))
                    .map(|_| rng.choice([0, 1, 2, rng.clone().u8(..12), 255]).unwrap())
                    .collect();
                header.kind = rng.choice([Kind::Control, Kind::Control, Kind::Survey]).unwrap() as u8;
                (header.tag, header.bytes) = (rng.u64(..4), payload.len() as u32);
            }
            6 | 7 if is_control => mutate(rng, &mut payload),
            _ => mutate(rng, header.as_mut_bytes()),
        }
        // Mostly the stream stays in step, so that the engine sees the frame.
        if rng.u8(..16) != 0 {
            payload.resize(header.payload_bytes().min(1 << 16), 0);
        }
        self.queue(&header, &payload);
    }
}
