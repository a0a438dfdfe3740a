//! Keeps a mapping readable when its file is cut short.
//!
//! Touching a page past the file's end raises `SIGBUS`. The handler here puts zeros in place of that
//! mapping and notes it. Any other `SIGBUS` goes to whichever handler was there before.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{iter, mem, ptr};

/// The place of one mapping. Slots are used again but never freed, so the handler needs no lock.
#[derive(Default)]
struct Slot {
    /// Odd while the range is that of a live mapping.
    generation: AtomicUsize,
    start: AtomicUsize,
    end: AtomicUsize,
    has_faulted: AtomicBool,
    next: Option<&'static Slot>,
}

static SLOTS: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());
static FREE: Mutex<Vec<&'static Slot>> = Mutex::new(Vec::new());
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();
static PAGE: AtomicUsize = AtomicUsize::new(1);

fn first_slot() -> Option<&'static Slot> {
    // SAFETY: it is null or a leaked box, which is only shared from then on.
    unsafe { SLOTS.load(SeqCst).as_ref() }
}

/// Guards a mapping. It must be dropped before that is unmapped.
pub(super) struct Guard(&'static Slot);

impl Guard {
    pub(super) fn new(mapping: &[u8]) -> Self {
        PREVIOUS.get_or_init(install);
        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = free.pop().unwrap_or_else(|| {
            let slot = &*Box::leak(Box::new(Slot { next: first_slot(), ..Slot::default() }));
            SLOTS.store(ptr::from_ref(slot).cast_mut(), SeqCst);
            slot
        });
        slot.start.store(mapping.as_ptr().addr(), SeqCst);
        slot.end.store(mapping.as_ptr_range().end.addr(), SeqCst);
        slot.has_faulted.store(false, SeqCst);
        slot.generation.fetch_add(1, SeqCst);
        Self(slot)
    }

    pub(super) fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.generation.fetch_add(1, SeqCst);
        FREE.lock().unwrap_or_else(PoisonError::into_inner).push(self.0);
    }
}

impl Slot {
    /// Puts zeros in place of its mapping, if that holds `address`.
    fn rescue(&self, address: usize) -> bool {
        let generation = self.generation.load(SeqCst);
        let range = self.start.load(SeqCst)..self.end.load(SeqCst);
        let is_live = generation % 2 == 1 && self.generation.load(SeqCst) == generation;
        if !is_live || !range.contains(&address) {
            return false;
        }
        self.has_faulted.store(true, SeqCst);
        let start = range.start - range.start % PAGE.load(SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let (at, len) = (ptr::without_provenance_mut(start), range.end - start);
        // SAFETY: these are the pages of a mapping that this thread was reading, so it is still
        // alive. They stay readable, and are unmapped with it.
        unsafe { libc::mmap(at, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    }
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Gives the action that it replaced.
fn install() -> libc::sigaction {
    // SAFETY: all zeros is a valid action, the pointers are to locals, and the handler makes only
    // system calls and atomic accesses.
    unsafe {
        PAGE.store(libc::sysconf(libc::_SC_PAGESIZE) as usize, SeqCst);
        let (mut action, mut previous): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = on_bus_error as Handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid `info` to a handler that has `SA_SIGINFO`.
    let address = unsafe { (*info).si_addr() }.addr();
    if iter::successors(first_slot(), |slot| slot.next).any(|slot| slot.rescue(address)) {
        return;
    }
    let previous = PREVIOUS.get().map(|action| (action.sa_sigaction, action.sa_flags));
    // SAFETY: a previous handler has the type that its flags say. With none, the signal is raised
    // again with its default action, which ends the process.
    unsafe {
        match previous {
            None | Some((libc::SIG_DFL | libc::SIG_IGN, _)) => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            Some((handler, flags)) if flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            Some((handler, _)) => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}
