//! The caller's side of a rendezvous: a rank reports to rank 0 or to its parent, and rank 0 finds out who has its
//! address.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::{Duration, Instant};

use outboard_transport::backoff::{Backoff, SleepRange};

use super::address::{Address, Endpoint, Listener};
use super::connection::{Connection, GREETING, HANDSHAKE_TIMEOUT, Hello, Message};
use super::wait::Wait;
use super::{Participant, tree};

/// The remedy for an address that cannot be used.
pub const CHOOSE_ANOTHER: &str = "set OUTBOARD_RENDEZVOUS on every rank to a free HOST:PORT on the machine of rank 0, or on one machine to @NAME";

/// How a call ends once all ranks have arrived.
pub enum Placement {
    /// The listener is this rank's parent.
    Child(Connection),
    /// This rank's parent listens here.
    Redirected(Endpoint),
}

/// One rank's calls to one listener.
pub struct Client<'a> {
    participant: &'a Participant,
    address: &'a Address,
    /// The rank that listens at the address.
    server: usize,
    wait: Wait,
    backoff: Backoff,
    /// Whom this rank waits for, as far as it knows.
    awaited: String,
    /// Whether `server` is known to have listened. If it no longer does, it has left.
    has_listened: bool,
    /// The listener for this rank's children, if it has any. It is opened during the first call to rank 0.
    pub listener: Option<Listener>,
}

impl<'a> Client<'a> {
    pub fn new(participant: &'a Participant, address: &'a Address, server: usize) -> Self {
        Self {
            participant,
            address,
            server,
            wait: Wait::start(participant.rank, participant.timeout),
            backoff: Backoff::default(),
            awaited: format!("rank {server}"),
            has_listened: server != 0,
            listener: None,
        }
    }

    /// Calls the listener until all the ranks that it expects have arrived.
    pub fn join(&mut self) -> Result<Placement, String> {
        loop {
            match self.call() {
                Ok(connection) => {
                    if let Some(placement) = self.receive_answers(connection)? {
                        return Ok(placement);
                    }
                }
                Err(error) => match error.kind() {
                    ErrorKind::ConnectionRefused if self.has_listened => return Err(self.server_left()),
                    ErrorKind::ConnectionRefused => self.awaited = "rank 0, which is not listening".into(),
                    ErrorKind::TimedOut if !self.has_listened => {
                        self.awaited = format!(
                            "rank 0, whose address does not answer; if another program has it, {CHOOSE_ANOTHER}"
                        );
                    }
                    ErrorKind::InvalidData => {
                        return Err(format!("another program has this address; {CHOOSE_ANOTHER}"));
                    }
                    ErrorKind::TimedOut
                    | ErrorKind::UnexpectedEof
                    | ErrorKind::ConnectionReset
                    | ErrorKind::BrokenPipe => {}
                    _ => return Err(format!("cannot reach rank {}: {error}", self.server)),
                },
            }
            self.sleep()?;
        }
    }

    /// On rank 0, listens on the address. While another job's rank 0 has it, this waits for that job to form its team.
    pub fn listen(mut self) -> Result<(Listener, Wait), String> {
        let holder_timeout = HANDSHAKE_TIMEOUT.min(self.participant.timeout / 2);
        let mut deadline = Instant::now() + holder_timeout;
        loop {
            match self.address.listen() {
                Ok(listener) => return Ok((listener, self.wait)),
                Err(error) if error.kind() != ErrorKind::AddrInUse => {
                    return Err(format!("cannot listen there: {error}; {CHOOSE_ANOTHER}"));
                }
                Err(_) if Instant::now() >= deadline => {
                    return Err(format!("the address is in use, and not by outboard; {CHOOSE_ANOTHER}"));
                }
                Err(_) => {}
            }
            match self.call_until(deadline).and_then(|mut holder| holder.receive(0, deadline)) {
                Ok(Message::OtherJob(difference)) => {
                    self.awaited = format!("the address, which a job with another {difference} is using");
                    deadline = Instant::now() + holder_timeout;
                }
                Ok(Message::Failed(reason)) => return Err(reason),
                // The holder may just have finished, or be an outgoing connection that was given the port.
                _ => {}
            }
            self.sleep()?;
        }
    }

    fn call(&mut self) -> io::Result<Connection> {
        self.call_until(self.wait.deadline().min(Instant::now() + HANDSHAKE_TIMEOUT))
    }

    /// Connects, and answers the listener's greeting.
    fn call_until(&mut self, deadline: Instant) -> io::Result<Connection> {
        let Participant { rank, size, nonce, ref job, .. } = *self.participant;
        let mut connection = self.address.connect(deadline)?;
        if !matches!(connection.receive(0, deadline)?, Message::Greeting(GREETING)) {
            return Err(ErrorKind::InvalidData.into());
        }
        if rank != 0 && self.server == 0 && self.listener.is_none() && tree::locate(rank, size).1.len() > 1 {
            self.listener = Some(self.address.listen_beside(&connection, nonce)?);
        }
        let listener = self.listener.as_ref().map(|listener| listener.endpoint.clone());
        connection.send(&Message::Hello(Hello { rank, nonce, job: job.clone(), listener }), deadline)?;
        Ok(connection)
    }

    /// Reads the answers to a hello. Returns `None` if this rank must call again.
    fn receive_answers(&mut self, mut connection: Connection) -> Result<Option<Placement>, String> {
        loop {
            match connection.receive(0, self.wait.next_check()) {
                Ok(Message::Waiting(ranks)) => (self.awaited, self.has_listened) = (ranks.to_string(), true),
                Ok(Message::AllArrived { parent: None }) => return Ok(Some(Placement::Child(connection))),
                Ok(Message::AllArrived { parent: Some(parent) }) => {
                    return Ok(Some(Placement::Redirected(parent.seen_through(&connection))));
                }
                Ok(Message::Failed(reason)) => return Err(reason),
                Ok(Message::OtherJob(_)) if self.has_listened => return Err(self.server_left()),
                Ok(Message::OtherJob(difference)) => {
                    self.awaited = format!("rank 0; the one that listens there has another {difference}");
                    return Ok(None);
                }
                Err(error) if error.kind() == ErrorKind::TimedOut => self.wait.check(&self.awaited)?,
                // The next call shows whether the listener has left.
                Ok(_) | Err(_) => return Ok(None),
            }
        }
    }

    fn server_left(&self) -> String {
        match format!("rank {}", self.server) {
            server if server == self.awaited => format!("{server} left"),
            server => format!("{server} left during the wait for {}", self.awaited),
        }
    }

    /// Sleeps before the next call. The more ranks there are to call rank 0, the less often each does.
    fn sleep(&mut self) -> Result<(), String> {
        let shortest = Duration::from_millis(5) + Duration::from_micros(100) * self.participant.size as u32;
        let sleep =
            self.backoff.next_sleep(SleepRange::new(shortest, Duration::from_millis(500) + shortest * 4, 4));
        thread::sleep(sleep.min(self.wait.next_check().saturating_duration_since(Instant::now())));
        self.wait.check(&self.awaited)
    }
}
