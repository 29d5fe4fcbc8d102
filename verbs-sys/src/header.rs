//! Has a C++ compiler compare this crate's declarations with the installed header.

use std::io::Write;
use std::process::{Command, Stdio};

/// How this crate lays a struct out.
pub(crate) struct Layout {
    pub name: &'static str,
    /// The size, unless only a prefix is declared.
    pub bytes: Option<usize>,
    /// The path, the offset and the size of each field.
    pub fields: Vec<(&'static str, usize, usize)>,
}

/// Gives a function's type as the sizes of its result and of its arguments.
const PRELUDE: &str = "
#include <cstddef>
#include <type_traits>
#include <infiniband/verbs.h>
template <size_t...> struct Sizes {};
template <class T> constexpr size_t bytes = sizeof(T);
template <> constexpr size_t bytes<void> = 0;
template <class R, class... A> Sizes<bytes<R>, bytes<A>...> sizes(R (*)(A...));
";

fn claims() -> Vec<String> {
    let mut claims: Vec<_> =
        crate::CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
    for Layout { name, bytes, fields } in crate::layouts() {
        claims.extend(bytes.map(|bytes| format!("sizeof({name}) == {bytes}")));
        for (path, offset, bytes) in fields.into_iter().filter(|(path, ..)| !path.starts_with('_')) {
            claims.push(format!("offsetof({name}, {path}) == {offset}"));
            claims.push(format!("sizeof((({name} *)0)->{path}) == {bytes}"));
        }
    }
    for (name, result, arguments) in crate::SIGNATURES {
        let arguments: String = arguments.iter().map(|bytes| format!(", {bytes}")).collect();
        claims.push(format!("std::is_same_v<decltype(sizes({name})), Sizes<{result}{arguments}>>"));
    }
    claims
}

fn holds(claims: &[String]) -> bool {
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-xc++", "-"]).stdin(Stdio::piped());
    let mut compiler = compiler.spawn().expect("a C++ compiler is installed");
    let assertions: String =
        claims.iter().map(|claim| format!("static_assert({claim}, {claim:?});\n")).collect();
    write!(compiler.stdin.take().unwrap(), "{PRELUDE}{assertions}").unwrap();
    compiler.wait().unwrap().success()
}

#[test]
#[ignore = "it needs libibverbs-dev and g++; `cargo xtask ci verbs-header` runs it"]
fn the_declarations_match_the_installed_library() {
    assert!(holds(&claims()));
    assert!(!holds(&["sizeof(ibv_sge) == 1".into()]), "a false claim must fail");
    crate::load().unwrap();
}
