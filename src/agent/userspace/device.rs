//! Adapts the stack to the packet loop's `Device`. The connections' tasks run while the loop waits.

use std::{future::poll_fn, io, time::Duration};

use tokio::{runtime::Runtime, task::yield_now, time::sleep};
use vpc_platform::packets::{
    ReadError,
    coalesce::WriteBatch,
    inputs::{Inputs, Ready},
    udp::ReceiveBatch,
};

use super::stack::{Outbox, Stack};
use crate::packets::Device;

pub struct StackDevice {
    stack: Stack,
    batch: Outbox,
    inputs: Box<dyn Inputs>,
    runtime: Runtime,
}

impl StackDevice {
    pub fn new(runtime: Runtime, stack: Stack, inputs: Box<dyn Inputs>) -> Self {
        Self { stack, batch: Outbox::default(), inputs, runtime }
    }
}

impl Device for StackDevice {
    fn has_offload(&self) -> bool {
        false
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

    fn receive_datagrams(&mut self, batch: &mut ReceiveBatch) -> io::Result<()> {
        self.inputs.receive(batch)
    }

    fn read(&mut self) -> Result<impl Iterator<Item = &[u8]>, ReadError> {
        self.stack.transmit(&mut self.batch);
        if self.batch.is_empty() { Err(ReadError::Empty) } else { Ok(self.batch.packets()) }
    }

    /// Always returns 0, because the stack counts its own drops with more precise reasons.
    fn write(&mut self, batch: &mut WriteBatch) -> usize {
        if !batch.is_empty() {
            self.stack.receive(batch);
        }
        0
    }
}
