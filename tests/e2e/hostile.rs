//! A client that breaks the rules fails alone, while another job goes on.

use std::fs::{self, OpenOptions};
use std::sync::Arc;
use std::time::Duration;

use outboard::{Collective, Error, Fault, Misuse, Op};
use outboard_proto::control::{AttachRequest, DescribeRequest, JoinTeamRequest};
use outboard_proto::{AgentId, BufferRef, Descriptor, Head, INLINE_BYTES, MemoryKind, Opcode, PROTOCOL};
use outboard_proto::{CompletionStatus, NodeSpec, Signature, TeamId, TeamSpec};
use outboard_transport::allocator::{Contents, Region, Registrar};
use outboard_transport::link::{self, HostEnd, LinkConfig};
use zerocopy::IntoBytes;

use crate::harness::{Agent, Job, Memory, Operation, agents, eventually};
use crate::offload::floats;

/// Runs `mischief` while another job runs verified allreduces on the same agents.
fn beside_a_job(mischief: impl FnOnce(&[Agent])) {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 2, &[], |rank| {
        let (context, team) = rank.join();
        let signature = floats(Collective::Allreduce, 200 << 10);
        let mut operation = Operation::new(&context, &team, signature, Memory::Library, 1);
        rank.report("here");
        let told = std::thread::spawn(|| std::io::stdin().lines().next());
        let mut stop = [0];
        while stop == [0] {
            stop = [u8::from(told.is_finished())];
            operation.check(&team);
            team.allreduce(&mut stop, Op::Min).unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
        team.close().unwrap();
    });
    job.arrive();
    mischief(&agents);
    job.proceed();
    job.finish();
    agents.iter().for_each(Agent::empties);
}

/// The address ranges of this process's shared mappings.
fn shared_mappings() -> Vec<(usize, usize)> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps.lines().filter(|line| line.contains("memfd:outboard"));
    let ranges = ranges.map(|line| line.split(' ').next().unwrap().split_once('-').unwrap());
    let number = |hex| usize::from_str_radix(hex, 16).unwrap();
    ranges.map(|(start, end)| (number(start), number(end))).collect()
}

#[test]
fn garbage_in_the_ring_fails_only_its_team() {
    beside_a_job(|agents| {
        for seed in 0..3 {
            Job::start(agents, 2, &[("SEED", &seed.to_string())], |rank| {
                let (_, team) = rank.join();
                if rank.rank == 1 {
                    let error = (0..).find_map(|_| team.barrier().err()).unwrap();
                    return assert_eq!(error, Error::Fault(Fault::RankDied { rank: 0 }));
                }
                team.barrier().unwrap();
                let [(start, end)] = shared_mappings()[..] else { panic!("the link has one mapping") };
                // SAFETY: the range is mapped, and the library expects its bytes to change at any time.
                let all = unsafe { std::slice::from_raw_parts_mut(start as *mut u8, end - start) };
                fastrand::Rng::with_seed(rank.setting("SEED")).fill(all);
                // The agent finds the garbage as it serves the other job.
                assert!(team.barrier().is_err());
                wait_for_the_agent_s_hang_up();
            })
            .finish();
        }
    });
}

/// Stays alive, so that it is the garbage that ends this rank.
fn wait_for_the_agent_s_hang_up() {
    use rustix::event::{PollFd, PollFlags, poll};
    let is_socket = |fd: &i32| {
        fs::read_link(format!("/proc/self/fd/{fd}"))
            .is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))
    };
    // SAFETY: the link keeps its socket open while the team lives.
    let sockets = (3..64).filter(is_socket).map(|fd| unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) });
    let mut sockets: Vec<_> = sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::empty())).collect();
    assert_eq!(poll(&mut sockets, None), Ok(1));
}

#[test]
fn a_shared_mapping_cannot_be_shrunk() {
    beside_a_job(|agents| {
        Job::start(agents, 2, &[], |rank| {
            let (context, team) = rank.join();
            let buffer = context.buffer::<u8>(4 << 20).unwrap();
            let request = team.iallreduce(buffer, Op::Sum).unwrap();
            let paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
            let is_shared =
                |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("memfd:"));
            let files: Vec<_> = paths.filter(is_shared).collect();
            assert!(!files.is_empty());
            for file in files {
                let file = OpenOptions::new().write(true).open(file).unwrap();
                assert_eq!(file.set_len(0).unwrap_err().kind(), std::io::ErrorKind::PermissionDenied);
                // It may empty its own buffers under the agent's hands, which then reads zeros.
                let punch = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(&file, punch, 0, 4 << 20).unwrap();
            }
            assert!(request.wait().unwrap().iter().all(|&sum| sum == 0));
            team.close().unwrap();
        })
        .finish();
    });
}

/// A client without the library.
pub struct Bare {
    pub link: Arc<dyn HostEnd>,
    token: Vec<u8>,
}

impl Bare {
    pub fn attach(agent: &Agent, job: &str) -> Result<Self, String> {
        let config = match std::env::var("OUTBOARD_LINK").as_deref() {
            Ok("doca") => LinkConfig::Doca(Default::default()),
            Ok("rdma") => LinkConfig::Rdma(Default::default()),
            _ => LinkConfig::Shm,
        };
        let (offer, dialing) = link::dial(&config).unwrap();
        let request = AttachRequest {
            protocol: PROTOCOL,
            link: config.name().into(),
            offer,
            job: job.into(),
            ..Default::default()
        };
        let reply = agent.call(async |mut client| client.attach(request).await);
        let reply = reply.map_err(|status| status.message().to_owned())?.into_inner();
        Ok(Self { link: dialing.finish(&reply.answer).unwrap(), token: reply.token })
    }

    /// Library buffers in memory that no other client of this process shares. It may be called only once.
    pub fn allocate<const COUNT: usize>(&self, bytes: usize) -> [Region; COUNT] {
        let memory = Registrar::new(self.link.clone(), Arc::default());
        [(); COUNT].map(|()| memory.allocate(bytes, Contents::Zeros).unwrap())
    }

    /// Becomes rank 0 of a new team of `ranks` on this agent.
    pub fn found(&self, agent: &Agent, ranks: usize) -> Result<u32, String> {
        agent.call(async |mut client| {
            let agent = AgentId(client.describe(DescribeRequest {}).await.unwrap().get_ref().node);
            let team = TeamSpec {
                id: TeamId(getrandom::u64().unwrap()),
                secret: [0; 16],
                fabric: "tcp".into(),
                nodes: vec![NodeSpec { agent, name: Default::default(), address: String::new(), group: 0 }],
                placement: vec![0; ranks],
                chunk_bytes: 4096,
                tuning: Default::default(),
            };
            let request = JoinTeamRequest { token: self.token.clone(), team: team.encode(), rank: 0 };
            let reply = client.join_team(request).await;
            reply.map(|reply| reply.get_ref().handle).map_err(|status| status.message().into())
        })
    }

    /// Posts an allreduce in `slot`.
    pub fn post(&self, team: u32, slot: u16, input: BufferRef, output: BufferRef) {
        let signature = Signature::new(Collective::Allreduce, input.bytes).to_wire();
        let head = Head {
            opcode: Opcode::Collective as u8,
            slot,
            generation: 1,
            team,
            signature,
            ..Head::default()
        };
        self.link.post(&Descriptor::new(head, [input, output, BufferRef::default()].as_bytes())).unwrap();
    }

    /// How the request in `slot` ends. `Err(None)` if the link ends first.
    pub fn outcome(&self, slot: u16) -> Result<(), Option<Fault>> {
        eventually("it ends", || self.link.is_complete(slot, 1) || self.link.check().is_err());
        match self.link.completion(slot, 1, &mut [0; INLINE_BYTES]) {
            Some((CompletionStatus::Done, _)) => Ok(()),
            failed => Err(failed.map(|(_, body)| Fault::decode(body).unwrap())),
        }
    }
}

#[test]
fn memory_that_is_not_the_client_s_is_out_of_reach() {
    const BYTES: usize = 64 << 10;
    beside_a_job(|agents| {
        let victim = Bare::attach(&agents[0], "").unwrap();
        let theirs = victim.allocate::<3>(BYTES);
        let span = theirs[2].block.span();
        // SAFETY: the region is this long, and no request names it yet.
        unsafe { span.start().write_bytes(0x5a, BYTES) };
        let foreign = theirs[2].handle.name();
        victim.post(victim.found(&agents[0], 1).unwrap(), 0, foreign, theirs[0].handle.name());
        victim.outcome(0).unwrap();

        let forgeries: [&dyn Fn(BufferRef) -> BufferRef; 6] = [
            &|_| foreign,
            &|own| BufferRef { address: own.address + 1, ..own },
            &|own| BufferRef { address: u64::MAX - 7, ..own },
            &|own| BufferRef { key: !own.key, ..own },
            &|own| BufferRef { kind: 77, ..own },
            &|own| BufferRef { address: 8, kind: MemoryKind::Process as u32, ..own },
        ];
        for (index, forge) in forgeries.iter().enumerate() {
            for as_output in [false, true] {
                let client = Bare::attach(&agents[0], "").unwrap();
                let own = client.allocate::<2>(BYTES);
                let (honest, forged) = (own[0].handle.name(), forge(own[1].handle.name()));
                let (input, output) = if as_output { (honest, forged) } else { (forged, honest) };
                client.post(client.found(&agents[0], 1).unwrap(), 0, input, output);
                let outcome = client.outcome(0);
                let is_expected = match &outcome {
                    // Over `shm` these two name other bytes of the client's own file.
                    Ok(()) => index < 2 && own[0].handle.access() == outboard_proto::Access::Mapped,
                    Err(None | Some(Fault::Memory { rank: 0 })) => true,
                    Err(Some(fault)) => matches!(fault, Fault::Misuse { misuse: Misuse::ForeignBuffer, .. }),
                };
                assert!(is_expected, "forgery {index}: {outcome:?}");
                // SAFETY: the regions are this long, and their requests have ended.
                let [stolen, kept] = [own[0].block.span(), span]
                    .map(|span| unsafe { std::slice::from_raw_parts(span.start(), BYTES) });
                assert!(!stolen.contains(&0x5a) && kept.iter().all(|&byte| byte == 0x5a));
            }
        }
    });
}

#[test]
fn buffers_that_partly_overlap_are_refused() {
    const BYTES: u64 = 64 << 10;
    beside_a_job(|agents| {
        let client = Bare::attach(&agents[0], "").unwrap();
        let [region] = client.allocate(2 * BYTES as usize);
        let refused = Err(Some(Fault::Misuse { rank: 0, misuse: Misuse::Overlap }));
        let cases = [
            (0, 1, refused.clone()),
            (64, 0, refused.clone()),
            (0, BYTES - 1, refused),
            (64, 64, Ok(())),
            (0, BYTES, Ok(())),
        ];
        for (slot, (input_at, output_at, expected)) in (0..).zip(cases) {
            let [input, output] = [input_at, output_at].map(|at| region.handle.name().slice(at, BYTES));
            client.post(client.found(&agents[0], 1).unwrap(), slot, input, output);
            assert_eq!(client.outcome(slot), expected, "input at {input_at}, output at {output_at}");
        }
    });
}
