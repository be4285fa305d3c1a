//! The ways to run a kernel, and which of them this processor has.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// No generated code: runs anywhere.
    Portable,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown instruction set {0:?}: expected avx512, avx2 or portable")]
pub struct UnknownIsa(String);

impl Isa {
    const ALL: [Isa; 3] = [Self::Avx512, Self::Avx2, Self::Portable];

    /// The paths that this machine can run, widest first.
    pub fn available() -> Vec<Isa> {
        Self::ALL.into_iter().filter(|isa| isa.is_available()).collect()
    }

    /// The path that is used unless the user names one.
    pub fn preferred() -> Isa {
        Self::ALL.into_iter().find(|isa| isa.is_available()).unwrap_or(Self::Portable)
    }

    /// The path that `name` stands for, if this machine can run it. Without a name, the preferred one.
    pub fn named_or_preferred(name: Option<&str>) -> Result<Isa, String> {
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(Self::preferred()) };
        let isa: Isa = name.parse().map_err(|unknown: UnknownIsa| unknown.to_string())?;
        let available: Vec<_> = Self::available().into_iter().map(Self::name).collect();
        let refusal = || format!("this processor cannot run {isa}, only {}", available.join(" or "));
        isa.is_available().then_some(isa).ok_or_else(refusal)
    }

    pub fn is_available(self) -> bool {
        #[cfg(all(target_arch = "x86_64", unix))]
        {
            use std::arch::is_x86_feature_detected as has;
            match self {
                Self::Avx512 => has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
                Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
                Self::Portable => true,
            }
        }
        #[cfg(not(all(target_arch = "x86_64", unix)))]
        {
            self == Self::Portable
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Isa {
    type Err = UnknownIsa;

    fn from_str(name: &str) -> Result<Self, UnknownIsa> {
        Self::ALL.into_iter().find(|isa| isa.name() == name).ok_or_else(|| UnknownIsa(name.to_owned()))
    }
}
