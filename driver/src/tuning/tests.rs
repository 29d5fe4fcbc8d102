use outboard_proto::Algorithm;

use super::*;

/// Files of this version are in use, so this text must go on being read.
const CLEAN: &str = r#"version = 1
offload_from = "64 KiB"

[[rule]]
collective = "allreduce"
up_to = "8 KiB"
min_agents = 4
max_agents = 64
radix = 8
chunk = "32 KiB"
algorithm = "knomial"

[[rule]]
collective = "reduce-scatter"
algorithm = "recursive-doubling"
"#;

#[test]
fn every_key_is_read_and_written() {
    let first = Rule {
        collective: Collective::Allreduce,
        max_bytes: 8192,
        min_agents: 4,
        max_agents: 64,
        algorithm: Algorithm::Knomial,
        radix: 8,
        chunk_bytes: 32768,
    };
    let second = Rule::always(Collective::ReduceScatter, Algorithm::RecursiveDoubling);
    let tuning = Tuning { rules: vec![first, second], offload_from_bytes: Some(65536) };
    assert_eq!((parse(CLEAN).as_ref(), format(&tuning).as_str()), (Ok(&tuning), CLEAN));
    let never = Tuning { offload_from_bytes: Some(u64::MAX), ..Tuning::default() };
    assert_eq!(parse(&format(&never)), Ok(never));
}

#[test]
fn a_file_as_people_edit_it_equals_a_clean_one() {
    let edited = "\u{feff}# ours\r\n\r\nversion=1\r\noffload_from = 65536\r\nrule = [\r\n\
        { algorithm = 'KNomial', collective = ' Allreduce', up_to = '8k', chunk = '32KB', radix = '8', \
        min_agents = 4, max_agents = 64 },\r\n{ collective = 'reduce_scatter', algorithm = 'Recursive_Doubling' }]";
    assert_eq!(parse(edited), parse(CLEAN));
}

#[test]
fn a_mistake_is_reported_with_its_line() {
    for (right, wrong, line, words) in [
        ("\"allreduce\"", "\"alreduce\"", 5, "is not a collective; use barrier, allreduce"),
        ("\"knomial\"", "\"bruck\"", 11, "is not an algorithm of allreduce; use knomial"),
        ("\"knomial\"", "\"auto\"", 11, "is not an algorithm"),
        ("\"knomial\"", "\"ring\"", 9, "ring has no radix"),
        ("radix = 8", "radix = 1", 9, "not a number from 2"),
        ("radix = 8", "radix = 264", 9, "not a number from 2"),
        ("max_agents = 64", "max_agents = 3", 8, "not a number from 4"),
        ("\"8 KiB\"", "\"big\"", 6, "is not a size"),
        ("\"8 KiB\"", "-1", 6, "is not a size"),
        ("\"8 KiB\"", "8k", 6, "8k"),
        ("\"32 KiB\"", "8", 10, "a chunk is from 256 B"),
        ("\"32 KiB\"", "\"4G\"", 10, "a chunk is from 256 B"),
        ("\"64 KiB\"", "\"nevr\"", 2, "is not a size"),
        ("up_to", "upto", 6, "unknown field `upto`"),
    ] {
        let error = parse(&CLEAN.replacen(right, wrong, 1)).unwrap_err().to_string();
        assert!(error.contains(&format!("line {line}")) && error.contains(words), "{wrong}: {error}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_or_has_only_whole_rules() {
    let whole = parse(CLEAN).unwrap().rules;
    for end in 0..CLEAN.len() {
        assert!(parse(&CLEAN[..end]).ok().is_none_or(|cut| whole.starts_with(&cut.rules)), "{end}");
    }
}

#[test]
fn other_files_are_refused() {
    let many = format(&Tuning { rules: vec![parse(CLEAN).unwrap().rules[1]; 1025], ..Tuning::default() });
    for (result, words) in [
        (parse(""), "starts with `version = 1`"),
        (parse("version = 2\nnovelty = 1"), "reads version 1, not 2"),
        (parse(&many), "the most is 1024"),
        (load("/dev/zero".as_ref()), "over 1 MiB"),
        (load("/no/such/file".as_ref()), "No such file"),
    ] {
        assert!(result.as_ref().is_err_and(|error| error.0.contains(words)), "{result:?}");
    }
}
