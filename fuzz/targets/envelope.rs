#![no_main]
vpc_operator_fuzz::target!();
