//! What the parts of the InfiniBand lab share: the subnet's mirror in shared memory, and the
//! messages to and from the fabric process. docs/labs.md shows how they fit together.

pub mod link;
pub mod mad;
pub mod mapping;
pub mod message;
pub mod paths;
pub mod settings;
pub mod subnet;
pub mod sysfs;
pub mod topology;

/// CLOCK_MONOTONIC in nanoseconds, which every process of a lab shares.
pub fn monotonic_ns() -> u64 {
    let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC).expect("Linux has this clock");
    std::time::Duration::from(now).as_nanos() as u64
}

/// The C function that a preloaded one of the same name hides.
#[macro_export]
macro_rules! next {
    ($name:ident: fn($($argument:ty),*) -> $result:ty) => {{
        type Function = unsafe extern "C" fn($($argument),*) -> $result;
        static REAL: std::sync::OnceLock<Function> = std::sync::OnceLock::new();
        *REAL.get_or_init(|| {
            // SAFETY: the name ends in NUL.
            let symbol = unsafe { libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()) };
            // SAFETY: the caller states the function's type, and null becomes `None`.
            unsafe { std::mem::transmute::<*mut libc::c_void, Option<Function>>(symbol) }.expect(stringify!($name))
        })
    }};
}
