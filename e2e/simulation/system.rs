//! Replaces the C library's clock and random numbers on the simulation's thread.
//!
//! The linker prefers these definitions to the library's, so they also reach boringtun's timers, ring's keys, tokio,
//! kube and the hash order of the standard maps. None of those needs a feature that could leak into the real programs.

#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ffi::{c_int, c_long, c_uint, c_void},
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
    time::Duration,
};

use nix::libc::{self, clockid_t, timespec};

/// What one host's clocks show.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub monotonic: Duration,
    /// Unlike `monotonic`, this goes on while the host sleeps.
    pub since_boot: Duration,
    pub wall: Duration,
}

thread_local! {
    static CLOCKS: Cell<Option<Clocks>> = const { Cell::new(None) };
    static ENTROPY: Cell<Option<u64>> = const { Cell::new(None) };
}

pub fn set_clocks(clocks: Clocks) {
    CLOCKS.set(Some(clocks));
}

/// Makes all of this thread's random numbers follow from `seed`. The thread must not have used any yet.
pub fn seed(seed: u64) {
    ENTROPY.set(Some(seed));
    fastrand::seed(!seed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let Some(clocks) = CLOCKS.get() else {
        // SAFETY: The arguments are the caller's, for the system call of the same name.
        return unsafe { syscall(libc::SYS_clock_gettime, clock.into(), time as c_long, 0, 0, 0, 0) } as c_int;
    };
    let shown = match clock {
        libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE => clocks.wall,
        libc::CLOCK_BOOTTIME => clocks.since_boot,
        _ => clocks.monotonic,
    };
    // SAFETY: The caller passes a pointer that is valid for writing.
    unsafe { time.write(timespec { tv_sec: shown.as_secs() as _, tv_nsec: shown.subsec_nanos().into() }) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, length: usize, flags: c_uint) -> isize {
    // SAFETY: The arguments are the caller's, for the system call of the same name.
    unsafe { syscall(libc::SYS_getrandom, buffer as c_long, length as c_long, flags.into(), 0, 0, 0) as isize }
}

/// ring and boringtun ask for random numbers through this function. The real one is variadic, which on 64-bit Linux passes
/// integers just as this signature does.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    if let Some(state) = ENTROPY.get().filter(|_| number == libc::SYS_getrandom && b > 0) {
        let mut random = fastrand::Rng::with_seed(state);
        // SAFETY: The caller passes a buffer of `b` bytes that is valid for writing.
        (0..b as usize).for_each(|at| unsafe { (a as *mut u8).add(at).write(random.u8(..)) });
        ENTROPY.set(Some(random.get_seed()));
        return b;
    }
    // SAFETY: The symbol that is found is the C library's own `syscall`, which takes these arguments.
    unsafe {
        if REAL.load(Relaxed).is_null() {
            REAL.store(libc::dlsym(libc::RTLD_NEXT, c"syscall".as_ptr()), Relaxed);
        }
        let real: unsafe extern "C" fn(c_long, ...) -> c_long = std::mem::transmute(REAL.load(Relaxed));
        real(number, a, b, c, d, e, f)
    }
}
