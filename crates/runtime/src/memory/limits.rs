//! How much memory the machine, a container and `ulimit` allow this process.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

pub(super) fn machine() -> usize {
    // SAFETY: `sysconf` only reads.
    let bytes = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES).saturating_mul(libc::sysconf(libc::_SC_PAGESIZE)) };
    usize::try_from(bytes).unwrap_or(0)
}

/// The tightest limit of the process's control group and those above it.
pub(super) fn container() -> Option<usize> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
    system.process(own)?.cgroup_limits()?.total_memory.try_into().ok()
}

/// The lesser of `ulimit -v` and `ulimit -d`, which count what is mapped whether or not it is in use.
pub(super) fn address_space() -> Option<usize> {
    let limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: it only writes its result.
        unsafe { libc::getrlimit(resource, &mut limit) };
        usize::try_from(limit.rlim_cur).ok().filter(|_| limit.rlim_cur != libc::RLIM_INFINITY)
    };
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().filter_map(limit).min()
}
