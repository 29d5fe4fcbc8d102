//! Makes and connects this agent's end of a connection.
//!
//! For a queue pair those are firmware commands, which take milliseconds, and a new team may need hundreds. An agent
//! therefore leaves them to a [thread](BuilderThread), so that its other teams go on meanwhile. A driver inside a rank
//! may not have a thread, and takes the same steps at once.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use rustix::event::EventfdFlags;

use super::Connections;
use crate::device_thread::DeviceThread;
use crate::fabric::EndpointId;
use crate::fabric::backend::Backend;
use crate::fabric::peer_table::{ConnectionState, Peer};
use crate::fabric::setup::ConnectRequest;

/// What happens to this agent's end once it has been built.
pub(in crate::fabric) enum NextStep {
    /// It is new, and is described to the peer in a dial.
    Dial,
    /// It is new and connected, and is described in the reply to the peer's request.
    Reply(ConnectRequest),
    /// The peer has accepted the dial on this stream, and the end has been connected to the peer's.
    Open(TcpStream),
}

/// A peer's state while its end is with the thread.
pub(in crate::fabric) struct Build {
    /// Tells this build's result from that of an earlier one which was given up.
    serial: u64,
    pub next: NextStep,
    /// Whether spare connections have already been closed to make room for it.
    is_retry: bool,
}

enum BuildError {
    /// The end could not be made, perhaps because the device is full.
    Create(io::Error),
    Connect(io::Error),
}

type BuildResult<B> = Result<<B as Backend>::Connection, BuildError>;
type FinishedBuild<B> = (EndpointId, u64, BuildResult<B>);

pub(super) struct BuilderThread<B: Backend> {
    thread: DeviceThread,
    results: (Sender<FinishedBuild<B>>, Receiver<FinishedBuild<B>>),
    /// Readable when there are results.
    event: Arc<OwnedFd>,
}

impl<B: Backend> Connections<B> {
    /// Has a thread make and connect the ends from now on.
    pub fn start_builder(&mut self) -> io::Result<()> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        self.setup.wake_on(event.as_fd())?;
        let thread = DeviceThread::start("ob-connect")?;
        self.builder = Some(BuilderThread { thread, results: mpsc::channel(), event: Arc::new(event) });
        Ok(())
    }

    /// Makes a new end, for a dial or for the reply to a request.
    pub(super) fn create_end(&mut self, id: EndpointId, next: NextStep, is_retry: bool) {
        let remote = match &next {
            NextStep::Reply(request) => {
                B::decode(&request.private_data).map(Some).map_err(BuildError::Connect)
            }
            _ => Ok(None),
        };
        let create = self.backend.prepare(id).map_err(BuildError::Create);
        self.build(id, next, is_retry, move || {
            let remote = remote?;
            let mut connection = create?(remote.as_ref()).map_err(BuildError::Create)?;
            if let Some(remote) = remote {
                B::connect(&mut connection, &remote, false).map_err(BuildError::Connect)?;
            }
            Ok(connection)
        });
    }

    /// Connects the end of a dial that the peer has accepted.
    pub(super) fn connect_end(
        &mut self,
        id: EndpointId,
        mut connection: B::Connection,
        stream: TcpStream,
        private_data: &[u8],
    ) {
        let remote = B::decode(private_data);
        self.build(id, NextStep::Open(stream), false, move || {
            let connected = remote.and_then(|remote| B::connect(&mut connection, &remote, true));
            connected.map(|()| connection).map_err(BuildError::Connect)
        });
    }

    fn build(
        &mut self,
        id: EndpointId,
        next: NextStep,
        is_retry: bool,
        job: impl FnOnce() -> BuildResult<B> + Send + 'static,
    ) {
        self.last_build += 1;
        let serial = self.last_build;
        self.peers[id].state = ConnectionState::Building(Build { serial, next, is_retry });
        let Some(builder) = &self.builder else { return self.on_built(id, serial, job()) };
        let (results, event) = (builder.results.0.clone(), builder.event.clone());
        builder.thread.run(move || {
            // The send fails only if the fabric is gone, and the write only if the descriptor is readable already.
            let _ = results.send((id, serial, job()));
            let _ = rustix::io::write(&event, &1u64.to_ne_bytes());
        });
    }

    /// Goes on with the connections whose ends the thread has built.
    pub(super) fn take_built_ends(&mut self) {
        let Some(builder) = &self.builder else { return };
        // The read fails only if there is no event to clear.
        let _ = rustix::io::read(&builder.event, &mut [0; 8]);
        for (id, serial, result) in builder.results.1.try_iter().collect::<Vec<_>>() {
            self.on_built(id, serial, result);
        }
    }

    /// Takes the next step, unless the connection has been given up or replaced meanwhile.
    fn on_built(&mut self, id: EndpointId, serial: u64, result: BuildResult<B>) {
        let is_awaited = |peer: &&mut Peer<B>| matches!(&peer.state, ConnectionState::Building(build) if build.serial == serial);
        let Some(&mut Peer { agent, address, epoch, .. }) = self.peers.get_mut(id).filter(is_awaited) else {
            return;
        };
        let ConnectionState::Building(Build { next, is_retry, .. }) = self.take_state(id) else {
            unreachable!("the state was just matched");
        };
        match (result, next) {
            (Err(BuildError::Create(_)), next) if !is_retry => {
                self.close_spare_connections();
                self.create_end(id, next, true);
            }
            (Err(BuildError::Create(error) | BuildError::Connect(error)), next) => {
                if let NextStep::Reply(request) = next {
                    request.reply(&B::encode_refusal(&error));
                }
                self.fail(id, &error);
            }
            (Ok(connection), NextStep::Dial) => {
                let address = address.expect("only a peer with an address is dialled");
                self.setup.dial(agent, address, &self.backend.encode(&connection, epoch));
                self.peers[id].state = ConnectionState::Connecting(connection);
            }
            (Ok(connection), NextStep::Reply(request)) => {
                let stream = request.reply(&self.backend.encode(&connection, epoch));
                self.open(id, connection, stream);
            }
            (Ok(connection), NextStep::Open(stream)) => self.open(id, connection, stream),
        }
    }

    /// Closes the connections that were only kept for a later team.
    fn close_spare_connections(&mut self) {
        // A peer without an address has dialled for a team that the driver has yet to hear of.
        let is_spare = |peer: &Peer<B>| {
            !peer.is_in_use && peer.address.is_some() && peer.has_resources() && peer.is_drained()
        };
        self.peers.ids_where(is_spare).into_iter().for_each(|spare| self.close(spare));
    }

    fn open(&mut self, id: EndpointId, connection: B::Connection, stream: TcpStream) {
        if let Err(error) = self.backend.watch(&stream, id) {
            return self.fail(id, &error);
        }
        self.peers[id].state = ConnectionState::Open(connection, stream);
        self.flush_peer(id);
    }
}
