fn main() -> std::process::ExitCode {
    vpc_operator::dataplane_main()
}
