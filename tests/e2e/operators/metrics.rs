//! The metrics themselves, health, and `outboard top`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::{fs, ptr};

use outboard::Op;

use super::{get, monitored, outboard, printed, scrape, with_a_slow_rank};
use crate::harness::{Job, eventually};

#[test]
fn the_counts_are_exact_and_a_team_s_series_end_with_it() {
    let (agents, addresses) = monitored(2, &[]);
    Job::start(&agents, 3, &[], |rank| {
        let (_, team) = rank.join();
        (0..5).for_each(|_| team.allreduce(&mut [1u8; 1000], Op::Sum).unwrap());
        if rank.rank == 0 {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        team.barrier().unwrap();
        team.close().unwrap();
    })
    .finish();
    eventually("the team is gone", || agents.iter().all(|agent| agent.figures().team_count == 0));
    let [first, second] = [0, 1].map(|index| scrape(&addresses[index]));
    for (series, value) in [
        (r#"outboard_operations_total{collective="allreduce"}"#, 5),
        (r#"outboard_operations_total{collective="barrier"}"#, 1),
        (r#"outboard_operation_bytes_total{collective="allreduce"}"#, 5000),
        (r#"outboard_phase_duration_seconds_bucket{collective="allreduce",phase="run",le="+Inf"}"#, 5),
        (r#"outboard_requests_total{outcome="done"}"#, 2 * 7),
        (r#"outboard_team_failures_total{kind="rank_died"}"#, 0),
        ("outboard_attaches_total", 2),
        ("outboard_pool_slots_used", 0),
        ("outboard_progress_up", 1),
    ] {
        assert_eq!(first.get(series), Some(&value.into()), "{series}");
    }
    let sent = first[r#"outboard_fabric_bytes_total{direction="sent"}"#];
    assert!(sent >= 5000.0 && sent == second[r#"outboard_fabric_bytes_total{direction="received"}"#]);
    assert!(first.keys().all(|series| !series.contains("team=")));
    assert_eq!(get(&addresses[0], "/").0, 404);
}

#[test]
fn metrics_and_top_point_to_the_slow_rank() {
    // Rank 2 has an agent to itself, and rank 3 shares one.
    for slow in [2, 3] {
        let (agents, addresses) = monitored(3, &[]);
        let _job = with_a_slow_rank(&agents, 4, slow);
        let top = printed(&mut outboard(&agents[1..2], &["top", "--once", "--interval", "1500ms"]));
        println!("{top}");
        let worst = top.lines().skip_while(|line| !line.starts_with("STRAGGLER")).nth(1).unwrap();
        assert_eq!(
            worst.split_whitespace().take(2).collect::<Vec<_>>(),
            [slow.to_string(), format!("a{}", slow % 3)]
        );
        assert!(!top.contains('\x1b'));

        let all = addresses.iter().flat_map(|address| scrape(address));
        let mut late: Vec<_> = all.filter(|(series, _)| series.starts_with("outboard_rank_late")).collect();
        late.sort_by(|a, b| b.1.total_cmp(&a.1));
        assert!(late[0].0.contains(&format!("rank=\"{slow}\"")) && late[0].1 > 0.25, "{late:?}");
        assert!(late[1..].iter().all(|(_, time)| *time < late[0].1 / 2.0), "{late:?}");
        let waited =
            scrape(&addresses[1]).into_iter().filter(|(series, _)| series.starts_with("outboard_peer_wait"));
        assert!(waited.map(|(_, time)| time).sum::<f64>() > 0.25);
    }
}

#[test]
fn idle_connections_give_way_to_a_health_check() {
    let (_agents, addresses) = monitored(1, &[]);
    let mut idle: Vec<_> = (0..100).map(|_| TcpStream::connect(&addresses[0]).unwrap()).collect();
    assert_eq!(get(&addresses[0], "/healthz").0, 200);
    // The check did not wait for a timeout: the oldest connections have ended, and a later one of the first 64 has not.
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    write!(idle[63], "GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(&idle[63]).unwrap().ends_with("ok\n"));
}

#[test]
fn health_fails_while_the_progress_thread_is_stuck() {
    let (agents, addresses) = monitored(1, &[]);
    assert_eq!(get(&addresses[0], "/healthz"), (200, "ok\n".into()));
    let mut threads = fs::read_dir(format!("/proc/{}/task", agents[0].pid())).unwrap().flatten();
    let thread =
        threads.find(|thread| fs::read(thread.path().join("comm")).unwrap() == b"ob-progress\n").unwrap();
    let thread: libc::pid_t = thread.file_name().to_str().unwrap().parse().unwrap();
    // A signal would stop every thread, and a debugger can stop one.
    // SAFETY: these requests take no addresses, and the thread is one of this test's own child.
    let debug = |request| assert_eq!(unsafe { libc::ptrace(request, thread, 0usize, 0usize) }, 0);
    debug(libc::PTRACE_SEIZE);
    debug(libc::PTRACE_INTERRUPT);
    // SAFETY: the status may be null.
    assert_eq!(unsafe { libc::waitpid(thread, ptr::null_mut(), libc::__WALL) }, thread);
    let replies = std::thread::scope(|scope| {
        let address = &addresses[0];
        ["/healthz", "/readyz", "/metrics"]
            .map(|path| scope.spawn(move || get(address, path)))
            .map(|asked| asked.join())
    });
    debug(libc::PTRACE_DETACH);
    let [health, readiness, metrics] = replies.map(Result::unwrap);
    assert_eq!((health, readiness.0), ((503, "the progress thread is stuck\n".into()), 503));
    assert!(metrics.1.contains("\noutboard_progress_up 0\n"));
    assert_eq!(get(&addresses[0], "/healthz").0, 200);
}
