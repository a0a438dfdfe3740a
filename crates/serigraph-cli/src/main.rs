//! The `serigraph` command.

fn main() -> std::process::ExitCode {
    serigraph_cli::main(std::env::args_os(), 0).into()
}
