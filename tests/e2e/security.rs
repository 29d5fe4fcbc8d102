//! Who gets in, and that those who do not cannot keep the others out.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use outboard::{Bootstrap, Context, Error, Fault, Op, TeamOptions};
use outboard_proto::control::{Address, AttachRequest, DescribeRequest, JoinTeamRequest};
use outboard_proto::{AgentId, NodeSpec, PROTOCOL, TeamId, TeamSpec};
use outboard_transport::link::{self, LinkConfig};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::harness::{Agent, Job, OUTBOARD, Rank, agents, printed};

pub struct CredentialSet(pub TempDir);

impl CredentialSet {
    pub fn new() -> Self {
        Self::with(&[])
    }

    pub fn with(flags: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        printed(Command::new(OUTBOARD).arg("credentials").arg(folder.path()).args(flags));
        Self(folder)
    }

    pub fn file(&self, role: &str) -> String {
        format!("{}/{role}.pem", self.0.path().display())
    }

    pub fn agent(&self, name: &str) -> Agent {
        let credentials = format!("credentials={}", self.file("agent"));
        Agent::start(name, &["--listen", "127.0.0.1:0", "--set", &credentials])
    }
}

pub fn sums(rank: &Rank) {
    let (_, team) = rank.join();
    let mut ones = vec![1; 50_000];
    team.allreduce(&mut ones, Op::Sum).unwrap();
    assert_eq!(ones, vec![rank.size as i32; 50_000]);
    team.close().unwrap();
}

#[test]
fn only_the_cluster_s_credentials_get_in() {
    let (cluster, other) = (CredentialSet::new(), CredentialSet::new());
    let agents = [cluster.agent("a0"), cluster.agent("a1")];
    // As an editor on another system would save it.
    let saved = cluster.file("saved");
    let text = fs::read_to_string(cluster.file("client")).unwrap();
    fs::write(&saved, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    // Trusts the cluster, and shows a certificate that the cluster did not sign.
    let forged = other.file("forged");
    fs::write(&forged, fs::read_to_string(other.file("admin")).unwrap() + &text).unwrap();

    for (file, words) in [
        (String::new(), "OUTBOARD_CREDENTIALS"),
        (other.file("client"), "files of the same set"),
        (forged, "OUTBOARD_CREDENTIALS"),
        (cluster.file("missing"), "No such file"),
        (OUTBOARD.into(), "outboard credentials"),
    ] {
        let job = Job::start(&agents, 1, &[("OUTBOARD_CREDENTIALS", &file)], |rank| {
            rank.report(Context::new().unwrap_err());
        });
        let error = job.read_line().remove(0);
        assert!(error.contains(words), "{file}: {error}");
    }
    Job::start(&agents, 3, &[("OUTBOARD_CREDENTIALS", &saved)], sums).finish();
}

#[test]
fn an_agent_needs_its_own_file_kept_private() {
    let cluster = CredentialSet::new();
    let refusal = |role| {
        let setting = format!("credentials={}", cluster.file(role));
        let output =
            Command::new(OUTBOARD).args(["agent", "--check-config", "/dev/null", "--set", &setting]).output();
        String::from_utf8(output.unwrap().stderr).unwrap()
    };
    assert_eq!(refusal("agent"), "");
    assert!(refusal("client").contains("use agent.pem"));
    fs::set_permissions(cluster.file("agent"), Permissions::from_mode(0o644)).unwrap();
    assert!(refusal("agent").contains("chmod"));

    let before = fs::read(cluster.file("admin")).unwrap();
    assert!(
        !Command::new(OUTBOARD).arg("credentials").arg(cluster.0.path()).output().unwrap().status.success()
    );
    assert_eq!(fs::read(cluster.file("admin")).unwrap(), before);
}

#[test]
fn agents_with_a_wrong_or_no_fabric_key_get_no_connection() {
    let (cluster, other) = (CredentialSet::new(), CredentialSet::new());
    let start = |name, cluster: &CredentialSet| {
        Agent::start(name, &["--set", &format!("credentials={}", cluster.file("agent"))])
    };
    for outsider in [start("a1", &other), Agent::start("a1", &[])] {
        let agents = [start("a0", &cluster), outsider];
        Job::start(&agents, 2, &[], |rank| {
            let error = rank.join().1.allreduce(&mut [1], Op::Sum).unwrap_err();
            assert!(matches!(error, Error::Fault(Fault::AgentUnreachable { .. })), "{error}");
        })
        .finish();
        assert!(agents.iter().all(|agent| agent.figures().bytes_received == 0));
    }
}

#[test]
fn joining_a_team_takes_its_secret() {
    agents(1, &[])[0].call(async |mut client| {
        let agent = AgentId(client.describe(DescribeRequest {}).await.unwrap().get_ref().node);
        let node = NodeSpec { agent, name: "a0".try_into().unwrap(), address: String::new(), group: 0 };
        let team = |secret| TeamSpec {
            id: TeamId(7),
            secret,
            fabric: "tcp".into(),
            nodes: vec![node.clone()],
            placement: vec![0, 0],
            chunk_bytes: 4096,
            tuning: Default::default(),
        };
        let (mut links, mut answers) = (Vec::new(), Vec::new());
        for (secret, rank, token) in [(1, 0, None), (2, 1, None), (1, 1, Some(vec![0; 16])), (1, 1, None)] {
            let (offer, dialing) = link::dial(&LinkConfig::Shm).unwrap();
            let attach =
                AttachRequest { protocol: PROTOCOL, link: "shm".into(), offer, ..Default::default() };
            let reply = client.attach(attach).await.unwrap().into_inner();
            links.push(dialing.finish(&reply.answer).unwrap());
            let join = JoinTeamRequest {
                token: token.unwrap_or(reply.token),
                team: team([secret; 16]).encode(),
                rank,
            };
            answers.push(
                client
                    .join_team(join)
                    .await
                    .map_or_else(|status| status.message().into(), |_| "joined".to_owned()),
            );
        }
        for (answer, words) in
            answers.iter().zip(["joined", "another secret", "does not know this client", "joined"])
        {
            assert!(answer.contains(words), "{answers:?}");
        }
    });
}

#[test]
fn a_library_of_another_release_is_refused_clearly() {
    agents(1, &[])[0].call(async |mut client| {
        let attach = AttachRequest { protocol: PROTOCOL + 1, link: "shm".into(), ..Default::default() };
        let refusal = client.attach(attach).await.unwrap_err();
        assert!(refusal.message().contains("install the same release"), "{refusal}");
    });
}

#[test]
fn idle_and_oversized_connections_do_not_starve_real_clients() {
    // With what other tests have open, the usual limit of 1,024 files may be too few.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let agents = agents(2, &["--listen", "127.0.0.1:0", "--set", "quota.clients=8"]);
    let fabric = agents[0].call(async |mut client| {
        let huge = AttachRequest { offer: vec![0; 8 << 20], ..Default::default() };
        assert!(client.attach(huge).await.is_err());
        client.describe(DescribeRequest {}).await.unwrap().into_inner().fabrics.remove(0).address
    });
    let mut idle = Vec::new();
    for address in [&agents[0].address, &fabric] {
        idle.extend((0..300).map(|_| TcpStream::connect(address).unwrap()));
        let mut babbler = TcpStream::connect(address).unwrap();
        while babbler.write_all(&[0xff; 4096]).is_ok() {}
    }
    Job::start(&agents, 2, &[], sums).finish();
    for oldest in [0, 300] {
        // It was dropped to make room, so this returns.
        idle[oldest].read_to_end(&mut Vec::new()).ok();
    }
}

/// On a busy machine, the ranks of a large job all hold their connections for a long time.
#[test]
fn every_rank_that_the_agent_allows_may_be_slow_to_attach() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let agent = Agent::start("a0", &["--set", "quota.clients=300"]);
    agent.call(async |first| {
        let mut ranks = vec![first];
        while ranks.len() < 300 {
            ranks.push(Address::from(agent.address.as_str()).connect().await.unwrap());
        }
        // A listener that is full drops connections of this age.
        tokio::time::sleep(std::time::Duration::from_millis(600)).await;
        for rank in &mut ranks {
            let (offer, dialing) = link::dial(&LinkConfig::Shm).unwrap();
            let attach =
                AttachRequest { protocol: PROTOCOL, link: "shm".into(), offer, ..Default::default() };
            dialing.finish(&rank.attach(attach).await.unwrap().get_ref().answer).unwrap();
        }
    });
}

struct SingleRank;

impl Bootstrap for SingleRank {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        all.copy_from_slice(mine);
        Ok(())
    }
}

#[test]
fn a_crowd_of_real_clients_is_served() {
    let agent = Agent::start("a0", &["--set", "pool=512M", "--set", "chunk=4K"]);
    let join = || {
        let context = Context::builder().agent(&agent.address).build().unwrap();
        context.team(&mut SingleRank, &TeamOptions::default()).unwrap().close().unwrap();
    };
    std::thread::scope(|scope| (0..64).for_each(|_| drop(scope.spawn(join))));
    assert_eq!(agent.figures().requests_done, 64);
}
