//! `serigraph plan`.

use std::io::Write;

use serigraph::Cluster;
use serigraph_cluster::Ranks;

use super::Opened;
use crate::args::PlanArgs;
use crate::error::CliError;
use crate::files;

pub(crate) fn plan(
    args: &PlanArgs,
    cluster: &Cluster,
    out: &mut impl Write,
) -> Result<(), CliError> {
    if let Some(flags) = &args.training {
        return super::train::plan(args, flags, &Ranks::of(cluster).or_imagined(), out);
    }
    let reference = args.model.model.to_str().and_then(|text| text.strip_prefix("hf:"));
    let is_repository =
        reference.is_some_and(|it| it.trim_end_matches('/').matches('/').count() < 2);
    if is_repository || args.model.model.is_dir() {
        return super::generate::plan(args, out);
    }
    let mut opened = Opened::new(&args.model, &Ranks::of(cluster).or_imagined())?;
    opened.session.declare_bounds(args.bounds.largest.clone())?;
    let report = opened.session.explain(opened.named())?;
    if let Some(path) = args.html.as_ref().filter(|_| cluster.rank() == 0) {
        let model = &args.model.model;
        let title = model.file_name().unwrap_or(model.as_os_str()).to_string_lossy();
        let page = report.to_html(&title);
        files::write_with(path, &opened.sources(), |file| file.write_all(page.as_bytes()))?;
    }
    if args.json {
        return Ok(writeln!(out, "{}", report.to_json())?);
    }
    write!(out, "{report}")?;
    Ok(args.html.iter().try_for_each(|path| writeln!(out, "saved     {}", path.display()))?)
}
