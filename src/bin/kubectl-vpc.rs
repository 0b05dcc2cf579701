fn main() -> std::process::ExitCode {
    vpc_platform::process::run_main(vpc_operator::plugin_main)
}
