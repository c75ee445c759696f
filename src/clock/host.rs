//! Whether this host's CPU counter can be trusted to keep time.

/// quanta checks that the CPU claims a steady counter, and otherwise asks the operating system.
/// Linux also tests that the cores' counters agree, so there the kernel's verdict counts too.
pub(super) fn counter_is_trusted() -> bool {
    let read = |name| {
        let path = format!("/sys/devices/system/clocksource/clocksource0/{name}_clocksource");
        std::fs::read_to_string(path).unwrap_or_default()
    };
    !cfg!(target_os = "linux") || kernel_trusts_counter(&read("current"), &read("available"))
}

/// The kernel trusts the counter if it keeps time by it. A guest often prefers its hypervisor's
/// clock to a sound TSC, and then the TSC is still listed as available: one that fails the kernel's
/// checks loses `CLOCK_SOURCE_VALID_FOR_HRES`, which takes it off that list (`__clocksource_unstable`
/// and `available_clocksource_show` in `kernel/time/clocksource.c`).
fn kernel_trusts_counter(current: &str, available: &str) -> bool {
    match current.trim() {
        "tsc" | "arch_sys_counter" => true,
        "kvm-clock" | "xen" | "hyperv_clocksource_tsc_page" | "hyperv_clocksource_msr" => {
            available.split_whitespace().any(|name| name == "tsc")
        }
        _ => false,
    }
}

#[cfg(all(test, not(tickgate_loom)))]
mod tests {
    #[test]
    fn the_counter_is_used_where_the_kernel_keeps_time_by_it_or_still_offers_it() {
        const HYPER_V: &str = "hyperv_clocksource_tsc_page\n";
        for (current, available, is_trusted) in [
            ("tsc\n", "tsc hpet acpi_pm \n", true),
            ("arch_sys_counter\n", "arch_sys_counter \n", true),
            ("kvm-clock\n", "kvm-clock tsc acpi_pm \n", true),
            ("xen\n", "xen tsc hpet acpi_pm \n", true),
            (
                HYPER_V,
                "hyperv_clocksource_tsc_page tsc hyperv_clocksource_msr acpi_pm \n",
                true,
            ),
            (
                HYPER_V,
                "hyperv_clocksource_tsc_page hyperv_clocksource_msr acpi_pm \n",
                false,
            ),
            ("kvm-clock\n", "kvm-clock acpi_pm \n", false),
            ("kvm-clock\n", "kvm-clock tsc-early acpi_pm \n", false),
            ("hpet\n", "hpet acpi_pm \n", false),
            ("hpet\n", "hpet acpi_pm jiffies tsc \n", false),
            ("", "", false),
        ] {
            assert_eq!(
                super::kernel_trusts_counter(current, available),
                is_trusted,
                "{current}{available}"
            );
        }
    }
}
