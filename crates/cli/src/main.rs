fn main() -> std::process::ExitCode {
    sandkeep::main()
}
