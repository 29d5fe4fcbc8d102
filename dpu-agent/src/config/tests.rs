use clap::Parser;

use super::*;
use crate::Flags;

fn parse(text: &str, flags: &[&str]) -> Result<AgentConfig, String> {
    let flags = Flags::parse_from(["agent"].iter().chain(flags));
    flags
        .settings()
        .and_then(|settings| AgentConfig::parse(text, &settings))
        .map_err(|error| format!("{error:#}"))
}

#[test]
fn a_file_as_people_save_it_equals_a_clean_one() {
    let clean = "chunk = 65536\nspin = \"50us\"\nlinks = [\"shm\"]\n[[fabric]]\nkind = \"tcp\"\n";
    let saved = "\u{feff}\r\nchunk = \"64k\"\r\n\r\nspin = ' 50 us'\r\nlinks = [\"SHM\"]\r\n[[fabric]]\r\nkind = \"Tcp\"";
    assert_eq!(parse(saved, &[]).unwrap(), parse(clean, &[]).unwrap());
    assert_eq!(parse("chunk = \"64 KiB\"", &[]).unwrap().chunk, Some(65536));
}

#[test]
fn a_mistake_is_reported_with_its_line() {
    for (line, words) in [
        ("wokers = 2", "unknown field `wokers`"),
        ("workers = -1", "expected usize"),
        ("workers = 1000", "at most 256"),
        ("pool = \"big\"", "is not a size"),
        ("pool = 64k", "line 3"),
        ("pool = \"4K\"", "cannot hold one team"),
        ("chunk = 1000", "multiple of 4 KiB"),
        ("silence = 4", "is not a time"),
        ("links = [\"pcie\"]", "unknown variant `pcie`"),
        ("listen = [\"1.2.3:x\"]", "IP:PORT"),
        ("listen = [\"192.0.2.1:7\"]", "insecure = true"),
        ("fabric = [{ kind = \"tcp\", listen = \"192.0.2.1\" }]", "insecure = true"),
        ("log = \"verbose\"", "is not a level"),
        ("[fabric]\nkind = \"tcp\"", "[[fabric]]"),
        ("listen = \"@a\"", "in brackets"),
        ("listen = [\"7470\"]", "IP:PORT"),
        ("listen = [\"http://127.0.0.1:7470\"]", "IP:PORT"),
        ("listen = [\"@a\", \"@a\"]", "given twice"),
        ("listen = [\"localhost\", \"tcp://127.0.0.1:7470\"]", "port 7470 is used twice"),
        ("metrics.listen = \"0.0.0.0:9\"\nlisten = [\"127.0.0.1:9\"]", "also in `listen`"),
        ("fabric = [{ kind = \"tcp\", listen = \"[::1]:9\" }]\nlisten = [\"[::1]:9\"]", "used twice"),
        ("quota.requests = 0", "use 1 to"),
        ("version = 2\nnovelty = 1", "reads version 1"),
        ("fabric = [{ kind = \"tcp\" }, { kind = \"tcp\" }]", "two fabrics"),
        ("fabric = [{ kind = \"tcp\", rdma.port = 1 }]", "no RDMA port"),
        ("fabric = [{ kind = \"verbs\", rdma.devise = \"mlx5_0\" }]", "unknown field `devise`"),
        ("fabric = [{ kind = \"tcp\", listen = \"0.0.0.0\" }]", "peers cannot connect"),
    ] {
        let error = parse(&format!("name = \"a\"\n\n{line}\n"), &[]).unwrap_err();
        assert!(error.contains("line 3") && error.contains(words), "{line}: {error}");
    }
}

#[test]
fn an_address_without_a_port_gets_the_default_one() {
    for address in ["127.0.0.1", "LocalHost", "tcp://127.0.0.1:7470", "tcp://localhost"] {
        assert_eq!(parse("", &["--listen", address]).unwrap().listen, ["127.0.0.1:7470"]);
    }
}

#[test]
fn flags_override_the_file() {
    let flags = ["--name", "b", "--set", "quota.teams=3", "--set", "pool=64M", "--fabric", "Six=tcp@[::1]:9"];
    let config = parse("name = \"a\"\nworkers = 2\n[quota]\nregions = 7\n", &flags).unwrap();
    assert_eq!((config.name.as_str(), config.workers, config.pool), ("b", Some(2), Some(64 << 20)));
    assert_eq!((config.quota.teams, config.quota.regions), (3, 7));
    let fabric = &config.driver().fabrics[0];
    assert_eq!((fabric.name.as_str(), fabric.listen.to_string().as_str()), ("six", "[::1]:9"));
    let error = parse("", &["--set", "wokers=2"]).unwrap_err();
    assert!(error.starts_with("wokers on the command line: unknown field"), "{error}");
}

#[test]
fn the_link_and_each_verbs_fabric_have_a_port_of_their_own() {
    let text = r#"
        links = ["rdma"]
        rdma.device = "mlx5_2"
        fabric = [
            { name = "roce", kind = "verbs", rdma.device = "mlx5_3" },
            { name = "ib", kind = "verbs", rdma = { device = "mlx5_1", link_layer = "InfiniBand", pkey = 0x8001 } },
        ]"#;
    let driver = parse(text, &[]).unwrap().driver();
    let kinds: Vec<_> = driver.fabrics.iter().map(|fabric| &fabric.kind).collect();
    let ([LinkConfig::Rdma(link)], [FabricKind::Verbs(roce), FabricKind::Verbs(ib)]) =
        (&driver.links[..], &kinds[..])
    else {
        panic!("{driver:?}")
    };
    assert_eq!([link, roce, ib].map(|port| port.device.clone().unwrap()), ["mlx5_2", "mlx5_3", "mlx5_1"]);
    assert_eq!((roce.pkey, ib.pkey), (None, Some(0x8001)));
}

#[test]
fn an_endless_file_is_refused() {
    let error = AgentConfig::load(Some("/dev/zero".as_ref()), &[]).unwrap_err();
    assert!(format!("{error:#}").contains("over 1 MiB"), "{error:#}");
}

#[test]
fn the_pool_and_the_chunk_suit_what_moves_the_data() {
    for (text, chunk_kib, pool_mib) in [
        ("", 512, 1024),
        ("pool = \"200M\"", 256, 200),
        ("pool = \"8M\"", 128, 8),
        ("links = [\"shm\", \"doca\"]", 128, 256),
        ("pool = \"2G\"\n[[fabric]]\nkind = \"verbs\"", 128, 2048),
    ] {
        let limits = parse(text, &[]).unwrap().driver().limits().unwrap();
        assert_eq!(limits.slot_bytes >> 10, chunk_kib, "{text}");
        assert!((limits.pool_bytes() >> 20).abs_diff(pool_mib) <= 1 + pool_mib / 64, "{text}: {limits:?}");
    }
}
