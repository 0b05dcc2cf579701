fn main() -> std::process::ExitCode {
    vpc_operator::manager_main()
}
