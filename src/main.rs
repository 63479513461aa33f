fn main() -> std::process::ExitCode {
    aicache::cli::main()
}
