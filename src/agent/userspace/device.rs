//! Adapts the stack to the packet loop's `Device`. The connections' tasks run while the loop waits.

use std::{future::poll_fn, io, time::Duration};

use tokio::{runtime::Runtime, task::yield_now, time::sleep};
use vpc_platform::packets::{
    Class, ReadError,
    coalesce::WriteBatch,
    inputs::{Inputs, Ready},
    udp::ReceiveBatch,
};
use vpc_protocol::ip;

use super::{
    stack::{Outbox, Stack},
    stacks::Stacks,
};
use crate::packets::Device;

pub struct StackDevice {
    stack: Stack,
    stacks: Stacks,
    batch: Outbox,
    inputs: Box<dyn Inputs>,
    runtime: Runtime,
}

impl StackDevice {
    pub fn new(runtime: Runtime, stacks: Stacks, thread: usize, inputs: Box<dyn Inputs>) -> Self {
        let stack = stacks.of_thread(thread).clone();
        stack.set_runtime(runtime.handle().clone());
        Self { stack, stacks, batch: Outbox::default(), inputs, runtime }
    }
}

impl Device for StackDevice {
    fn has_offload(&self) -> bool {
        true
    }

    fn wait(&mut self, includes_device: bool, limit: Duration) -> io::Result<Ready> {
        let Self { stack, inputs, runtime, .. } = self;
        let until_due = || if includes_device { stack.until_due() } else { Duration::MAX };
        runtime.block_on(async {
            // Yielding lets the tasks run however busy the loop is.
            yield_now().await;
            let pause = limit.min(until_due());
            let ready = tokio::select! {
                biased;
                ready = poll_fn(|context| inputs.poll_ready(context)) => ready?,
                () = std::future::ready(()), if pause.is_zero() => Ready::default(),
                () = poll_fn(|context| stack.poll_stirred(context)), if includes_device => Ready::default(),
                () = sleep(pause) => Ready::default(),
            };
            Ok(Ready { device: until_due().is_zero(), ..ready })
        })
    }

    /// The stack's connections send in turn, and their tasks can answer only between the loop's iterations.
    fn small_flows(&mut self) -> io::Result<Ready> {
        Ok(Ready::default())
    }

    fn receive_datagrams(&mut self, _: bool, batch: &mut ReceiveBatch) -> io::Result<()> {
        self.inputs.receive(batch)
    }

    fn read(&mut self, _: Class, each: impl FnMut(&mut [u8])) -> Result<(), ReadError> {
        self.stack.transmit(&mut self.batch);
        self.batch.for_each(each);
        if self.batch.is_empty() { Err(ReadError::Empty) } else { Ok(()) }
    }

    /// Always returns 0, because the stack counts its own drops with more precise reasons.
    fn write(&mut self, batch: &mut WriteBatch) -> usize {
        batch.drain_packets(|packet| {
            let source = ip::addresses(packet).map(|(source, _)| source);
            source.map_or(&self.stack, |source| self.stacks.with(source, self.stack.own_addresses())).receive(packet);
        });
        0
    }
}
