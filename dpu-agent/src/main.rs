//! `outboard-agent`.

fn main() -> std::process::ExitCode {
    outboard_agent::main(std::env::args_os())
}
