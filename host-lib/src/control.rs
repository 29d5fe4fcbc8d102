//! Calls to the agent's control service. Each call has its own connection, tokio runtime and thread, which all end with
//! the call. So a call works from inside any executor, and leaves nothing running.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use outboard_driver::Token;
use outboard_proto::control::{
    Address, AgentClient, AttachRequest, DescribeRequest, JoinTeamRequest, StatusRequest, TeamsRequest,
    job_token,
};
use outboard_proto::{AgentId, PROTOCOL, TeamId, TeamSpec};
use outboard_transport::link::doca::{self, DocaConfig};
use outboard_transport::link::{self, AgentContact, HostEnd, LinkConfig};

use crate::form::DriverInfo;
use crate::handover::Follower;
use crate::session::Session;
use crate::settings::{Settings, rdma_port};
use crate::{Error, Result};

pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The limit on a call that only checks whether the agent still works.
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// An agent's control service.
#[derive(Clone)]
pub(crate) struct Control {
    address: String,
}

impl Control {
    pub fn new(address: &str) -> Self {
        Self { address: address.into() }
    }

    fn absent(&self, cause: impl ToString) -> Error {
        Error::NoAgent { address: self.address.clone(), cause: cause.to_string() }
    }

    fn refused(&self, reason: impl Into<String>) -> Error {
        Error::Refused { agent: self.address.clone(), reason: reason.into() }
    }

    fn failed(&self, status: tonic::Status) -> Error {
        match std::error::Error::source(&status) {
            Some(cause) => self.absent(Address::from(self.address.as_str()).explain(cause)),
            None if status.code() == tonic::Code::Unavailable => self.absent(status.message()),
            None => self.refused(status.message()),
        }
    }

    /// Makes `calls`, which also get a copy of the connection's socket.
    fn call<T: Send>(
        &self,
        timeout: Duration,
        calls: impl AsyncFnOnce(AgentClient, Option<OwnedFd>) -> Result<T> + Send,
    ) -> Result<T> {
        let run = || {
            let mut connector = doca::Connector::new(DocaConfig::from_env());
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let address = Address::from(self.address.as_str());
            let comch = |name: &str| connector.connect(name);
            let all = async {
                let (client, socket) =
                    address.connect_keeping_socket(comch).await.map_err(|error| self.absent(error))?;
                calls(client, socket).await
            };
            let timed = runtime
                .map_err(Error::system("call the agent"))?
                .block_on(async { tokio::time::timeout(timeout, all).await });
            timed.map_err(|_| self.absent(format!("it did not answer in {timeout:?}")))?
        };
        // `thread::scope` would leave an allocation in a C program's main thread, which valgrind calls a leak.
        // SAFETY: the thread is joined at once, so what it borrows outlives it.
        #[allow(unsafe_code)]
        let spawn = || unsafe { outboard_transport::thread::builder("ob-control").spawn_unchecked(run) };
        // Blocking the signals also keeps an agent that hangs up from killing a C program with SIGPIPE.
        outboard_transport::thread::without_signals(spawn)
            .map_err(Error::system("call the agent"))?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Attaches this process to the agent as a client. Returns the agent's description, the name of the host link, and
    /// the session.
    pub fn attach(&self, settings: &Settings) -> Result<(DriverInfo, String, Arc<Session>)> {
        self.call(CALL_TIMEOUT, async |mut client, socket| {
            let about =
                client.describe(DescribeRequest {}).await.map_err(|status| self.failed(status))?.into_inner();
            if !about.supports_protocol(PROTOCOL) {
                let (theirs, ours) = (&about.version, env!("CARGO_PKG_VERSION"));
                return Err(self.refused(format!(
                    "it is release {theirs}, which cannot work with this library's {ours}; upgrade the older"
                )));
            }
            // The `doca` link has never been tested on a card, so it is used only if the link's name or the address
            // asks for it.
            let name = match (&settings.link, Address::from(self.address.as_str())) {
                (Some(name), _) => name.clone(),
                (None, Address::Doca(_)) => "doca".into(),
                (None, _) => about.links.iter().find(|name| *name != "doca").cloned().ok_or_else(|| {
                    self.refused(
                        "its only host link is doca, which must be asked for; set OUTBOARD_LINK=doca",
                    )
                })?,
            };
            if !about.links.contains(&name) {
                return Err(self.refused(format!(
                    "it has no host link {name:?}; it offers: {}",
                    about.links.join(", ")
                )));
            }
            let contact =
                AgentContact { hint: about.link_hints.get(&name).cloned().unwrap_or_default(), socket };
            let (offer, dialing) = link::dial_with(&link_config(&name)?, contact)
                .map_err(Error::system("start the host link"))?;
            let request = AttachRequest {
                protocol: PROTOCOL,
                link: name.clone(),
                offer,
                job: settings.job.clone(),
                job_token: job_token(),
                follows_handovers: true,
                ..AttachRequest::default()
            };
            let reply = client.attach(request).await.map_err(|status| self.failed(status))?.into_inner();
            let link = dialing.finish(&reply.answer).map_err(Error::system("finish the host link"))?;
            let token = Token::try_from(reply.token).map_err(|_| self.refused("its token is malformed"))?;
            let follower = Follower::new(self.clone(), token, name.clone(), link.clone(), &about.name);
            let session = Session::new(token, about.name.clone(), link, Some(follower), settings);
            let fabrics = about.fabrics.into_iter().map(|offer| (offer.name, offer.address)).collect();
            let (agent, chunk_bytes) = (AgentId(about.node), about.chunk_bytes);
            Ok((
                DriverInfo {
                    agent,
                    name: about.name,
                    group: about.group,
                    chunk_bytes,
                    fabrics,
                    tuning: about.tuning,
                    last_opcode: about.last_opcode,
                    host_cores: if name == LinkConfig::Shm.name() { about.cores } else { Vec::new() },
                },
                name,
                session,
            ))
        })
    }

    /// Links `end`, whose agent has handed over, to the successor. The client is about to post `held_requests` again.
    pub fn attach_again(
        &self,
        token: &Token,
        link: &str,
        end: &Arc<dyn HostEnd>,
        held_requests: u32,
    ) -> Result<()> {
        self.call(CALL_TIMEOUT, async |mut client, socket| {
            let about = client.describe(DescribeRequest {}).await.map_err(|status| self.failed(status))?;
            let hint = about.get_ref().link_hints.get(link).cloned().unwrap_or_default();
            let (offer, dialing) = end
                .clone()
                .redial(AgentContact { hint, socket })
                .map_err(Error::system("start the host link"))?;
            let request = AttachRequest {
                protocol: PROTOCOL,
                link: link.into(),
                offer,
                follows_handovers: true,
                earlier_token: token.to_vec(),
                held_requests,
                ..AttachRequest::default()
            };
            let reply = client.attach(request).await.map_err(|status| self.failed(status))?.into_inner();
            if reply.token != token {
                return Err(self.refused("its release has no handover"));
            }
            dialing.finish(&reply.answer).map(drop).map_err(Error::system("finish the host link"))
        })
    }

    /// How long ago a handover last paused one of the agent's teams. `None` if none has, or if the agent does not answer.
    pub fn paused_ago(&self) -> Option<Duration> {
        let status = async |mut client: AgentClient, _| {
            Ok(client
                .status(StatusRequest {})
                .await
                .map_err(|status| self.failed(status))?
                .get_ref()
                .paused_ago_ns)
        };
        self.call(QUERY_TIMEOUT, status).ok()?.map(Duration::from_nanos)
    }

    /// Has the agent ask the team's other agents which ranks have not posted its oldest open operation.
    pub fn late_ranks(&self, team: TeamId) -> Result<Vec<usize>> {
        let request = TeamsRequest {
            survey: vec![team.to_string()],
            wait_ms: 1000,
            job_token: job_token(),
            ..TeamsRequest::default()
        };
        self.call(CALL_TIMEOUT, async |mut client, _| {
            let teams = client.teams(request).await.map_err(|status| self.failed(status))?.into_inner().teams;
            let late = teams.into_iter().filter_map(|team| team.waiting).flat_map(|wait| wait.late_ranks);
            Ok(late.map(|rank| rank as usize).collect())
        })
    }

    /// Joins a team, and returns the handle for it.
    pub fn join(&self, token: &Token, spec: &TeamSpec, rank: u32) -> Result<u32> {
        let request = JoinTeamRequest { token: token.to_vec(), team: spec.encode(), rank };
        self.call(CALL_TIMEOUT, async |mut client, _| {
            Ok(client.join_team(request).await.map_err(|status| self.failed(status))?.get_ref().handle)
        })
    }
}

fn link_config(name: &str) -> Result<LinkConfig> {
    match name {
        "shm" => Ok(LinkConfig::Shm),
        "rdma" => rdma_port().map(LinkConfig::Rdma),
        "doca" => Ok(LinkConfig::Doca(DocaConfig::from_env())),
        _ => Err(Error::Setting {
            name: "the host link",
            value: name.into(),
            remedy: "this release of the library has shm, rdma and doca".into(),
        }),
    }
}
