//! What the sanitizers cannot see for themselves. `.ci/sanitize` sets `roundel_asan` or `roundel_tsan`,
//! and without them all of this compiles to nothing.

/// Whether freed tasks and packets go back to the allocator, where a sanitizer sees their lives end.
pub(crate) const NO_RECYCLING: bool = cfg!(any(roundel_asan, roundel_tsan));

#[cfg(roundel_asan)]
unsafe extern "C" {
    fn __asan_poison_memory_region(start: *const u8, len: usize);
    fn __asan_unpoison_memory_region(start: *const u8, len: usize);
    fn __asan_get_current_fake_stack() -> *mut u8;
    fn __asan_addr_is_in_fake_stack(
        stack: *mut u8,
        address: *const u8,
        start: *mut *mut u8,
        end: *mut *mut u8,
    ) -> *const u8;
}

/// Has AddressSanitizer report any use of `bytes` while they are `idle` in a pool. They must not be
/// idle when they go back to the system, which may hand out the same addresses again.
#[inline(always)]
pub(crate) fn set_idle(bytes: &[u8], idle: bool) {
    #[cfg(roundel_asan)]
    // SAFETY: these change only the sanitizer's record of live memory.
    unsafe {
        match idle {
            true => __asan_poison_memory_region(bytes.as_ptr(), bytes.len()),
            false => __asan_unpoison_memory_region(bytes.as_ptr(), bytes.len()),
        }
    }
    let _ = (bytes, idle);
}

/// Where the frame of `local` lies on the thread's stack. AddressSanitizer keeps locals elsewhere, to
/// catch their use after a return.
#[inline(always)]
pub(crate) fn stack_address(local: *const u8) -> usize {
    #[cfg(roundel_asan)]
    {
        let unwanted = std::ptr::null_mut();
        // SAFETY: it takes any address, and null for the bounds.
        let frame = unsafe {
            __asan_addr_is_in_fake_stack(__asan_get_current_fake_stack(), local, unwanted, unwanted)
        };
        if !frame.is_null() {
            return frame.addr();
        }
    }
    local.addr()
}

/// ThreadSanitizer's record of one stack that threads switch to.
#[cfg(not(roundel_loom))]
pub(crate) struct FiberRecord(#[cfg(roundel_tsan)] *mut u8);

#[cfg(roundel_tsan)]
unsafe extern "C" {
    fn __tsan_create_fiber(flags: u32) -> *mut u8;
    fn __tsan_destroy_fiber(fiber: *mut u8);
    fn __tsan_get_current_fiber() -> *mut u8;
    fn __tsan_switch_to_fiber(fiber: *mut u8, flags: u32);
}

#[cfg(not(roundel_loom))]
impl FiberRecord {
    pub(crate) fn new() -> Self {
        #[cfg(roundel_tsan)]
        // SAFETY: it only makes a record.
        return Self(unsafe { __tsan_create_fiber(0) });
        #[cfg(not(roundel_tsan))]
        Self()
    }

    /// Runs `visit`, which switches to the stack and back, and must not unwind.
    #[inline(always)]
    pub(crate) fn enter<T>(&mut self, visit: impl FnOnce() -> T) -> T {
        #[cfg(roundel_tsan)]
        // SAFETY: both records are alive, and the borrow keeps other threads off this one.
        unsafe {
            let outer = __tsan_get_current_fiber();
            __tsan_switch_to_fiber(self.0, 0);
            let result = visit();
            __tsan_switch_to_fiber(outer, 0);
            result
        }
        #[cfg(not(roundel_tsan))]
        visit()
    }
}

#[cfg(roundel_tsan)]
impl Drop for FiberRecord {
    fn drop(&mut self) {
        // SAFETY: no thread is inside `enter`.
        unsafe { __tsan_destroy_fiber(self.0) }
    }
}
