//! Comch: ordered messages between a server on the card and its clients on the host.

use std::collections::{HashMap, VecDeque};
use std::ffi::CString;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, slice, thread};

use doca_sys::*;

use super::engine::ProgressEngine;
use super::{OpenDevice, api, log, status};
use crate::backoff::Backoff;
use crate::link::doca::POLLING_SLEEPS;

/// How many clients the server's receive queue is shared among, if the device sets no limit.
const USUAL_CLIENTS: u32 = 512;
const MAX_WINDOW: u32 = 32;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The most calls of `doca_pe_progress` in one poll.
const ROUNDS: usize = 64;
/// The longest sleep once the notification handle is known to work.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

/// A connection. Numbers are never reused, and a client's only one is 0.
pub type ConnectionId = u64;

pub enum ComchEvent<'a> {
    Connected,
    Message(&'a [u8]),
    /// The connection has ended, or a message was lost on it.
    Lost,
}

enum QueuedEvent {
    Connected,
    Message(usize),
    Lost,
}

#[derive(Clone, Copy)]
enum Role {
    Server(*mut doca_comch_server),
    Client(*mut doca_comch_client),
}

/// The state that DOCA's callbacks change.
#[derive(Default)]
struct CallbackState {
    connections: HashMap<ConnectionId, *mut doca_comch_connection>,
    last_peer: ConnectionId,
    events: VecDeque<(ConnectionId, QueuedEvent)>,
    /// The queued messages, end to end.
    received: Vec<u8>,
    /// For each send task, its connection and a copy of its message.
    outgoing: Vec<(ConnectionId, Vec<u8>)>,
    /// The indices in `outgoing` that no task is using.
    unused: Vec<usize>,
}

pub struct Comch {
    role: Role,
    /// Owned, from a `Box`. Callbacks use it during `doca_pe_progress`, so it is borrowed only outside that call.
    state: *mut CallbackState,
    engine: ProgressEngine,
    /// Reset by each poll that finds an event.
    backoff: Backoff,
    /// Connections for which `doca_comch_server_disconnect` has asked to be called again.
    to_disconnect: Vec<ConnectionId>,
    /// The longest message.
    pub message_bytes: usize,
    /// How many messages each client may have on their way without overflowing the server's queue.
    pub window: u32,
    _device: Arc<OpenDevice>,
}

// SAFETY: a context belongs to one thread at a time, and every method that uses it takes `&mut self`.
unsafe impl Send for Comch {}

/// # Safety
/// Only for a callback of `connection`, which is a server's if `is_server`.
unsafe fn state_of<'a>(
    connection: *mut doca_comch_connection,
    is_server: bool,
) -> Option<(&'a mut CallbackState, ConnectionId)> {
    let comch = &api().comch;
    // SAFETY: the connection is alive during its callback, and its context's data is the state.
    unsafe {
        let (context, peer) = match is_server {
            true => (
                comch.doca_comch_server_as_ctx(comch.doca_comch_server_get_server_ctx(connection)),
                comch.doca_comch_connection_get_user_data(connection).u64_,
            ),
            false => (comch.doca_comch_client_as_ctx(comch.doca_comch_client_get_client_ctx(connection)), 0),
        };
        Some((&mut *call!(common.doca_ctx_get_user_data(context,; _)).ok()?.ptr.cast(), peer))
    }
}

unsafe extern "C" fn on_message<const SERVER: bool>(
    _: *mut doca_comch_event_msg_recv,
    start: *mut u8,
    len: u32,
    connection: *mut doca_comch_connection,
) {
    // SAFETY: this is the connection's callback, during which the message is valid.
    unsafe {
        let Some((state, peer)) = state_of(connection, SERVER).filter(|_| len != 0) else { return };
        state.received.extend_from_slice(slice::from_raw_parts(start, len as usize));
        state.events.push_back((peer, QueuedEvent::Message(len as usize)));
    }
}

type Change = *mut doca_comch_event_connection_status_changed;

unsafe extern "C" fn on_connected(_: Change, connection: *mut doca_comch_connection, succeeded: u8) {
    // SAFETY: this is the connection's callback.
    unsafe {
        let Some((state, _)) = (succeeded != 0).then(|| state_of(connection, true)).flatten() else { return };
        state.last_peer += 1;
        api().comch.doca_comch_connection_set_user_data(connection, doca_data { u64_: state.last_peer });
        state.connections.insert(state.last_peer, connection);
        state.events.push_back((state.last_peer, QueuedEvent::Connected));
    }
}

unsafe extern "C" fn on_disconnected(_: Change, connection: *mut doca_comch_connection, _: u8) {
    // SAFETY: this is the connection's callback.
    if let Some((state, peer)) = unsafe { state_of(connection, true) } {
        state.connections.remove(&peer);
        state.events.push_back((peer, QueuedEvent::Lost));
    }
}

unsafe extern "C" fn on_sent(task: *mut doca_comch_task_send, index: doca_data, state: doca_data) {
    let Api { common, comch, .. } = api();
    // SAFETY: the task is ours again, and its data and its context's are as `send` and `start` set them.
    unsafe {
        let (task, state) =
            (comch.doca_comch_task_send_as_task(task), &mut *state.ptr.cast::<CallbackState>());
        if common.doca_task_get_status(task) != DOCA_SUCCESS {
            state.events.push_back((state.outgoing[index.u64_ as usize].0, QueuedEvent::Lost));
        }
        state.unused.push(index.u64_ as usize);
        common.doca_task_free(task);
    }
}

impl Comch {
    /// A server, on a device of the card.
    pub fn serve(device: &Arc<OpenDevice>, name: &str) -> io::Result<Self> {
        Self::start(device, name, true)
    }

    /// Connects a client. This blocks until the server's thread has polled.
    pub fn connect(device: &Arc<OpenDevice>, name: &str) -> io::Result<Self> {
        let refused = |cause: String| {
            let remedy = "check that the agent runs, and that its representor is this host's device";
            let text = format!("Comch service {name:?} does not accept a client ({cause}); {remedy}");
            io::Error::new(io::ErrorKind::ConnectionRefused, text)
        };
        let mut channel = Self::start(device, name, false).map_err(|error| refused(error.to_string()))?;
        let started = Instant::now();
        while channel.engine.state() == DOCA_CTX_STATE_STARTING && started.elapsed() < CONNECT_TIMEOUT {
            if !channel.engine.progress() {
                thread::sleep(channel.backoff.next_sleep(POLLING_SLEEPS));
            }
        }
        match (channel.engine.state(), channel.role) {
            (DOCA_CTX_STATE_RUNNING, Role::Client(client)) => {
                // SAFETY: the client is running.
                let connection = unsafe { call!(comch.doca_comch_client_get_connection(client,; _)) }?;
                channel.state().connections.insert(0, connection);
                Ok(channel)
            }
            (DOCA_CTX_STATE_STARTING, _) => Err(refused(format!("no answer in {CONNECT_TIMEOUT:?}"))),
            _ => Err(refused("it is gone, or has all the clients that the device allows".into())),
        }
    }

    fn start(device: &Arc<OpenDevice>, name: &str, is_server: bool) -> io::Result<Self> {
        let (info, comch) = (device.info(), &api().comch);
        // SAFETY: the calls are in the documented order, and `drop` undoes as many as have succeeded.
        unsafe {
            let longest = call!(comch.doca_comch_cap_get_max_name_len(info,; _))?.saturating_sub(1) as usize;
            let name = CString::new(name).ok().filter(|_| (1..=longest).contains(&name.len()));
            let name =
                name.ok_or_else(|| io::Error::other(format!("a Comch name has 1 to {longest} bytes")))?;
            let bytes = call!(comch.doca_comch_cap_get_max_msg_size(info,; _))?;
            let queue = call!(comch.doca_comch_cap_get_max_recv_queue_size(info,; _))?;
            let clients = call!(comch.doca_comch_cap_get_max_clients(info,; _))?;
            let window = (queue / if clients == 0 { USUAL_CLIENTS } else { clients }).clamp(1, MAX_WINDOW);
            let tasks = call!(comch.doca_comch_cap_get_max_send_tasks(info,; _))?.min(2 * MAX_WINDOW);
            let (raw, host) = (device.raw, device.representor);
            let mut this = Self {
                engine: ProgressEngine::with_notifications()?,
                role: match is_server {
                    true => {
                        Role::Server(call!(comch.doca_comch_server_create(raw, host, name.as_ptr(),; _))?)
                    }
                    false => Role::Client(call!(comch.doca_comch_client_create(raw, name.as_ptr(),; _))?),
                },
                state: Box::into_raw(Box::new(CallbackState {
                    outgoing: vec![(0, Vec::new()); tasks as usize],
                    unused: (0..tasks as usize).collect(),
                    ..CallbackState::default()
                })),
                backoff: Backoff::default(),
                to_disconnect: Vec::new(),
                message_bytes: bytes as usize,
                window,
                _device: device.clone(),
            };
            let context = match this.role {
                Role::Server(it) => {
                    call!(comch.doca_comch_server_task_send_set_conf(
                        it,
                        Some(on_sent),
                        Some(on_sent),
                        tasks
                    ))?;
                    call!(comch.doca_comch_server_event_msg_recv_register(it, Some(on_message::<true>)))?;
                    call!(comch.doca_comch_server_event_connection_status_changed_register(
                        it,
                        Some(on_connected),
                        Some(on_disconnected)
                    ))?;
                    call!(comch.doca_comch_server_set_max_msg_size(it, bytes))?;
                    call!(comch.doca_comch_server_set_recv_queue_size(it, queue))?;
                    comch.doca_comch_server_as_ctx(it)
                }
                Role::Client(it) => {
                    call!(comch.doca_comch_client_task_send_set_conf(
                        it,
                        Some(on_sent),
                        Some(on_sent),
                        tasks
                    ))?;
                    call!(comch.doca_comch_client_event_msg_recv_register(it, Some(on_message::<false>)))?;
                    call!(comch.doca_comch_client_set_max_msg_size(it, bytes))?;
                    call!(comch.doca_comch_client_set_recv_queue_size(it, queue.min(MAX_WINDOW)))?;
                    comch.doca_comch_client_as_ctx(it)
                }
            };
            this.engine.start(context, this.state.cast())?;
            Ok(this)
        }
    }

    #[inline]
    fn state(&mut self) -> &mut CallbackState {
        // SAFETY: callbacks run only in progress, which needs `self` too.
        unsafe { &mut *self.state }
    }

    /// Sends a message of 1 to `message_bytes` bytes. False if all tasks are in use; a later [poll](Self::poll) frees
    /// them.
    pub fn send(&mut self, peer: ConnectionId, message: &[u8]) -> io::Result<bool> {
        let (role, is_running) = (self.role, self.engine.state() == DOCA_CTX_STATE_RUNNING);
        let state = self.state();
        let to = *state.connections.get(&peer).filter(|_| is_running).ok_or(io::ErrorKind::NotConnected)?;
        let Some(&index) = state.unused.last() else { return Ok(false) };
        let (owner, copy) = &mut state.outgoing[index];
        *owner = peer;
        message.clone_into(copy);
        let (start, len) = (copy.as_ptr().cast(), copy.len() as u32);
        // SAFETY: the connection is alive, and the copy is left alone until the task has ended.
        unsafe {
            let task = api().comch.doca_comch_task_send_as_task(match role {
                Role::Server(it) => {
                    call!(comch.doca_comch_server_task_send_alloc_init(it, to, start, len,; _))
                }
                Role::Client(it) => {
                    call!(comch.doca_comch_client_task_send_alloc_init(it, to, start, len,; _))
                }
            }?);
            api().common.doca_task_set_user_data(task, doca_data { u64_: index as u64 });
            call!(common.doca_task_submit(task)).inspect_err(|_| api().common.doca_task_free(task))?;
        }
        state.unused.pop();
        Ok(true)
    }

    /// Has the server close a connection, now or in a later poll.
    pub fn disconnect(&mut self, peer: ConnectionId) {
        self.to_disconnect.push(peer);
        self.retry_disconnects();
    }

    fn retry_disconnects(&mut self) {
        let (Role::Server(server), DOCA_CTX_STATE_RUNNING) = (self.role, self.engine.state()) else { return };
        for peer in std::mem::take(&mut self.to_disconnect) {
            let Some(connection) = self.state().connections.remove(&peer) else { continue };
            // SAFETY: the server is running, and the connection's end has not been reported.
            if unsafe { api().comch.doca_comch_server_disconnect(server, connection) } == DOCA_ERROR_AGAIN {
                self.state().connections.insert(peer, connection);
                self.to_disconnect.push(peer);
            }
        }
    }

    /// Passes each new event to `handle`, and returns whether there were any. It fails once the context has stopped.
    #[inline]
    pub fn poll(&mut self, mut handle: impl FnMut(ConnectionId, ComchEvent<'_>)) -> io::Result<bool> {
        let rounds = (0..ROUNDS).take_while(|_| self.engine.progress()).count();
        let (state, mut at) = (self.state(), 0);
        while let Some((peer, event)) = state.events.pop_front() {
            match event {
                QueuedEvent::Connected => handle(peer, ComchEvent::Connected),
                QueuedEvent::Lost => handle(peer, ComchEvent::Lost),
                QueuedEvent::Message(len) => {
                    handle(peer, ComchEvent::Message(&state.received[at..at + len]));
                    at += len;
                }
            }
        }
        state.received.clear();
        if rounds > 0 {
            self.backoff.reset();
        }
        if !self.to_disconnect.is_empty() {
            self.retry_disconnects();
        }
        match self.engine.state() {
            DOCA_CTX_STATE_RUNNING => Ok(rounds > 0),
            _ => status("the Comch context", DOCA_ERROR_CONNECTION_RESET).map(|()| false),
        }
    }

    /// Whether a message has been sent and its task has not ended yet.
    pub fn is_sending(&mut self) -> bool {
        self.state().unused.len() < self.state().outgoing.len()
    }

    /// Prepares for sleep on [`fd`](Self::fd), and says how long that may last. Call it after a [poll](Self::poll) that
    /// found nothing, and do not poll again before the sleep, since a poll disarms.
    pub fn arm(&mut self) -> Duration {
        log::forward();
        let is_waiting = !self.to_disconnect.is_empty() || self.is_sending();
        let pause = self.backoff.next_sleep(POLLING_SLEEPS);
        if self.engine.arm() && !is_waiting { LONGEST_SLEEP } else { pause }
    }

    pub fn is_armed(&self) -> bool {
        self.engine.is_armed()
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.engine.fd()
    }
}

impl Drop for Comch {
    fn drop(&mut self) {
        self.engine.stop();
        // SAFETY: the context is idle, so every task is back and no callback will run.
        unsafe {
            match self.role {
                Role::Server(server) => api().comch.doca_comch_server_destroy(server),
                Role::Client(client) => api().comch.doca_comch_client_destroy(client),
            };
            drop(Box::from_raw(self.state));
        }
    }
}
