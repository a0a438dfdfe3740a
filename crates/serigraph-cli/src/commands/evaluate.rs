//! `serigraph evaluate`.

use std::io::Write;

use serigraph_io::texts::MOST_ROW_BYTES;
use serigraph_runtime::words::printable;
use serigraph_tasks::{ClassScore, Columns};

use crate::args::EvaluateArgs;
use crate::error::CliError;
use crate::process;

pub(crate) fn evaluate(args: &EvaluateArgs, out: &mut dyn Write) -> Result<(), CliError> {
    process::count(3 * MOST_ROW_BYTES as u64);
    let loader = args
        .context
        .into_iter()
        .fold(super::loader(&args.task)?, |it, tokens| it.context(tokens.get()));
    let mut columns = Columns::default();
    (columns.text, columns.pair, columns.label) =
        (args.column.clone(), args.pair_column.clone(), args.label_column.clone());
    let found = loader.evaluate(&args.task.folder, &args.data, &columns)?;
    if args.json {
        return Ok(writeln!(out, "{}", found.to_json())?);
    }
    writeln!(out, "rows        {}\nloss        {:.4}", found.rows, found.loss)?;
    found
        .accuracy
        .iter()
        .try_for_each(|share| writeln!(out, "accuracy    {:.2}%", 100.0 * share))?;
    found.perplexity.iter().try_for_each(|own| writeln!(out, "perplexity  {own:.2}"))?;
    if !found.classes.is_empty() {
        writeln!(out, "\n    F1  precision  recall     rows  label")?;
    }
    for ClassScore { label, rows, precision, recall, f1, .. } in &found.classes {
        writeln!(out, "{f1:6.3}  {precision:9.3}  {recall:6.3}  {rows:7}  {}", printable(label))?;
    }
    Ok(())
}
