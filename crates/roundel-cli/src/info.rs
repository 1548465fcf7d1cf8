//! `roundel info`: what the library detects of this machine.

use std::io::Write;

use roundel::__private::{CudaDriver, Platform};
use roundel::Result;
use serde_json::{Value, json};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options, out: &mut dyn Write) -> Result<()> {
    let platform = Platform::detect();
    match options.json {
        true => writeln!(out, "{}", to_json(&platform))?,
        false => write!(out, "{}", to_text(&platform))?,
    }
    Ok(())
}

fn cuda_version(driver: &CudaDriver) -> Option<String> {
    (driver.version).map(|(major, minor)| format!("{major}.{minor}"))
}

fn to_json(platform: &Platform) -> Value {
    json!({
        "version": VERSION,
        "cores": {
            "usable": platform.usable_cores,
            "allowed": platform.allowed_cores,
            "quota": platform.core_quota,
        },
        "simd": platform.simd,
        "cuda": match &platform.cuda {
            Ok(driver) => json!({"version": cuda_version(driver), "devices": driver.devices}),
            Err(why) => json!({"error": why.to_string()}),
        },
        "mpi": match &platform.mpi {
            Ok(mpi) => json!({"version": mpi.version, "path": mpi.path.to_string_lossy()}),
            Err(why) => json!({"error": why.to_string()}),
        },
    })
}

fn to_text(platform: &Platform) -> String {
    let (usable, simd) = (platform.usable_cores, platform.simd);
    let allowed = (platform.allowed_cores).map_or("unknown".to_owned(), |it| it.to_string());
    let quota = (platform.core_quota).map_or("none".to_owned(), |it| format!("{it:.2}"));
    let cuda = match &platform.cuda {
        Ok(driver) => {
            let version = cuda_version(driver).unwrap_or("unknown".to_owned());
            format!("version {version}, GPUs: {}", driver.devices)
        }
        Err(why) => format!("none ({why})"),
    };
    let mpi = match &platform.mpi {
        Ok(mpi) => format!("{} ({})", mpi.version, mpi.path.display()),
        Err(why) => format!("none ({why})"),
    };
    format!(
        "Roundel  {VERSION}\n\
         cores    {usable} usable (affinity {allowed}, quota {quota})\n\
         SIMD     {simd}\n\
         CUDA     {cuda}\n\
         MPI      {mpi}\n"
    )
}
