//! The control API.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use outboard_driver::{CONNECTION_CHECK_TIMEOUT, Driver, Handle, JoinTeamError, Token};
use outboard_proto::control::control_server::Control;
use outboard_proto::control::{
    AttachReply, AttachRequest, DescribeReply, DescribeRequest, DrainReply, DrainRequest, FabricOffer,
    JoinTeamReply, JoinTeamRequest, StatusReply, StatusRequest, TeamsReply, TeamsRequest, TraceReply,
    TraceRequest,
};
use outboard_proto::{OLDEST_PROTOCOL, PROTOCOL, TeamSpec, Tuning};
use outboard_transport::cores;
use tokio::sync::{oneshot, watch};
use tonic::{Request, Response, Status};

use crate::access::{AgentCredentials, Identity};
use crate::config::AgentConfig;
use crate::operator;

type RpcResult<T> = Result<Response<T>, Status>;

const MAX_JOB_TOKEN_BYTES: usize = 256;

/// The gRPC service. Each connection has a copy, with the identity of its caller.
#[derive(Clone)]
pub struct Service {
    pub identity: Identity,
    /// A copy of the connection's socket, unless Comch carries it.
    pub socket: Option<Arc<OwnedFd>>,
    driver: Handle,
    description: Arc<DescribeReply>,
    /// The encoded tuning table, which a reload replaces.
    tuning: watch::Sender<Vec<u8>>,
    credentials: Option<AgentCredentials>,
}

impl Service {
    pub fn new(driver: Handle, config: &AgentConfig, credentials: Option<AgentCredentials>) -> Self {
        let fabrics = driver.fabrics().iter().map(|offer| FabricOffer {
            name: offer.name.clone(),
            kind: offer.kind.into(),
            address: offer.address.to_string(),
            direct_links: offer.direct.links.iter().map(|&link| link.into()).collect(),
            staged_links: offer
                .direct
                .staged
                .iter()
                .map(|(link, reason)| (link.to_string(), reason.clone()))
                .collect(),
        });
        let description = DescribeReply {
            version: env!("CARGO_PKG_VERSION").into(),
            oldest_protocol: OLDEST_PROTOCOL,
            newest_protocol: PROTOCOL,
            name: config.name.clone(),
            node: driver.agent_id().0,
            links: driver.links().into_iter().map(Into::into).collect(),
            fabrics: fabrics.collect(),
            group: config.group.clone(),
            chunk_bytes: driver.chunk_bytes(),
            last_opcode: outboard_proto::Opcode::LAST as u32,
            cores: config.cores.first().map_or_else(cores::allowed, |&core| cores::mask([core])),
            ..DescribeReply::default()
        };
        let tuning = watch::Sender::new(config.tuning.encode());
        Self {
            identity: Identity::ANONYMOUS,
            socket: None,
            driver,
            description: Arc::new(description),
            tuning,
            credentials,
        }
    }

    pub fn credentials(&self) -> Option<&AgentCredentials> {
        self.credentials.as_ref()
    }

    /// Gives this table to the clients that attach from now on.
    pub fn set_tuning(&self, tuning: &Tuning) {
        self.tuning.send_replace(tuning.encode());
    }

    pub fn driver(&self) -> &Handle {
        &self.driver
    }

    /// Checks the token of a client that comes back after a handover.
    async fn awaited_client(&self, token: Vec<u8>) -> Result<Token, Status> {
        let (token, caller) = (parse_token(token)?, self.identity.caller);
        let is_awaited = self.call_driver(move |driver| driver.awaits_client(&token, caller)).await?;
        is_awaited
            .then_some(token)
            .ok_or_else(|| refusal("it has not taken this client over; its log says why"))
    }

    /// Has the progress thread run `command`.
    pub async fn call_driver<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Driver) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.driver.call(move |driver| drop(reply.send(command(driver))));
        answer.await.map_err(|_| Status::unavailable("the agent is stopping"))
    }
}

fn parse_token(token: Vec<u8>) -> Result<Token, Status> {
    Token::try_from(token).map_err(|_| refusal("the token is malformed"))
}

fn refusal(error: impl ToString) -> Status {
    let reason = error.to_string();
    tracing::info!(reason, "refused a client");
    metrics::counter!("outboard_refusals_total").increment(1);
    Status::failed_precondition(reason)
}

/// Runs an attach that may block for good. Tokio's pool would not do, since the agent's exit waits for that. The quota
/// of clients bounds the threads that are blocked.
async fn on_own_thread<T: Send + 'static>(attach: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    let (reply, answer) = oneshot::channel();
    let thread =
        std::thread::Builder::new().name("ob-attach".into()).spawn(move || drop(reply.send(attach())));
    thread.map_err(|error| refusal(format!("the agent cannot start a thread: {error}")))?;
    answer.await.map_err(|_| Status::unavailable("the agent is stopping"))
}

#[tonic::async_trait]
impl Control for Service {
    async fn describe(&self, _: Request<DescribeRequest>) -> RpcResult<DescribeReply> {
        Ok(Response::new(DescribeReply {
            link_hints: self.driver.link_hints().collect(),
            tuning: self.tuning.borrow().clone(),
            credentials_expiry_unix_s: self.credentials().and_then(AgentCredentials::expiry_unix_s),
            ..(*self.description).clone()
        }))
    }

    async fn attach(&self, request: Request<AttachRequest>) -> RpcResult<AttachReply> {
        let AttachRequest {
            protocol,
            link,
            offer,
            job,
            job_token,
            follows_handovers,
            earlier_token,
            held_requests,
        } = request.into_inner();
        if job_token.len() > MAX_JOB_TOKEN_BYTES {
            return Err(refusal(format!("OUTBOARD_JOB_TOKEN may have at most {MAX_JOB_TOKEN_BYTES} bytes")));
        }
        if !self.description.supports_protocol(protocol) {
            let DescribeReply { oldest_protocol, newest_protocol, .. } = *self.description;
            return Err(refusal(format!(
                "the library speaks protocol {protocol} and the agent speaks {oldest_protocol} to {newest_protocol}; \
                 install the same release of both"
            )));
        }
        // The driver has one set of layouts, which serves every version in the advertised range.
        let socket = self.socket.as_deref().map(OwnedFd::try_clone).transpose().map_err(refusal)?;
        let (driver, caller) = (self.driver.clone(), self.identity.caller);
        let may_block = driver.attach_may_block(&link);
        let earlier_token = match earlier_token.is_empty() {
            true => None,
            false => Some(self.awaited_client(earlier_token).await?),
        };
        let attach = move || match earlier_token {
            Some(token) => {
                driver.attach_again(&link, &offer, caller, token, held_requests).map(|answer| (token, answer))
            }
            None => driver.attach(&link, &offer, caller, &job, follows_handovers),
        };
        let (token, answer) =
            if may_block { on_own_thread(attach).await? } else { attach() }.map_err(refusal)?;
        if let Some(socket) = socket {
            self.driver.watch_for_exit(token, socket);
        }
        if !job_token.is_empty() {
            self.call_driver(move |driver| driver.set_job_token(&token, job_token)).await?;
        }
        metrics::counter!("outboard_attaches_total").increment(1);
        Ok(Response::new(AttachReply { token: token.into(), answer }))
    }

    async fn join_team(&self, request: Request<JoinTeamRequest>) -> RpcResult<JoinTeamReply> {
        let JoinTeamRequest { token, team, rank } = request.into_inner();
        let token = parse_token(token)?;
        let spec = TeamSpec::decode(&team).map_err(refusal)?;
        let (id, (done, checked)) = (spec.id, oneshot::channel::<()>());
        let join = move |driver: &mut Driver| {
            driver.join(&token, spec, rank).inspect(|_| driver.check_connections(id, done))
        };
        let handle = self.call_driver(join).await?.map_err(|error| match error {
            JoinTeamError::HandingOver => Status::unavailable(error.to_string()),
            error => refusal(error),
        })?;
        tokio::time::timeout(CONNECTION_CHECK_TIMEOUT, checked).await.ok();
        Ok(Response::new(JoinTeamReply { handle }))
    }

    async fn status(&self, _: Request<StatusRequest>) -> RpcResult<StatusReply> {
        self.call_driver(operator::figures).await.map(Response::new)
    }

    async fn teams(&self, request: Request<TeamsRequest>) -> RpcResult<TeamsReply> {
        operator::teams(self, request.into_inner()).await.map(Response::new)
    }

    async fn drain(&self, request: Request<DrainRequest>) -> RpcResult<DrainReply> {
        self.identity.require_admin()?;
        let draining = !request.get_ref().cancel;
        self.call_driver(move |driver| driver.set_draining(draining)).await?;
        Ok(Response::new(DrainReply {}))
    }

    async fn trace(&self, request: Request<TraceRequest>) -> RpcResult<TraceReply> {
        self.identity.require_admin()?;
        operator::trace(self, request.into_inner()).await.map(Response::new)
    }
}

#[cfg(test)]
mod tests {
    use outboard_transport::link::{self, LinkConfig};

    use super::*;

    /// Stands for a later agent, whose range has grown beyond one version.
    #[tokio::test]
    async fn attach_accepts_exactly_the_advertised_protocol_versions() {
        let driver = Driver::new(&outboard_driver::Config::default()).unwrap();
        let mut service = Service::new(driver.handle().clone(), &AgentConfig::default(), None);
        Arc::make_mut(&mut service.description).newest_protocol += 2;
        for protocol in OLDEST_PROTOCOL - 1..=PROTOCOL + 3 {
            let (offer, _dialing) = link::dial(&LinkConfig::Shm).unwrap();
            let request = AttachRequest { protocol, link: "shm".into(), offer, ..AttachRequest::default() };
            let reply = service.attach(Request::new(request)).await;
            if (OLDEST_PROTOCOL..=PROTOCOL + 2).contains(&protocol) {
                reply.unwrap();
            } else {
                assert!(reply.unwrap_err().message().contains(&format!("speaks protocol {protocol} and")));
            }
        }
    }
}
