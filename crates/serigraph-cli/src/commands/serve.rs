//! `serigraph serve`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serigraph_server::Settings;

use crate::args::ServeArgs;
use crate::error::CliError;
use crate::files::has_extension;
use crate::{hub, process};

/// The name and the path of `[NAME=]MODEL`. With no name, it has that of its repository, folder or file.
fn named(argument: &Path) -> (String, PathBuf) {
    let given = argument.to_str().and_then(|text| text.split_once('='));
    if let Some((name, path)) = given.filter(|_| !argument.exists()) {
        return (name.into(), path.into());
    }
    if let Some(reference) = hub::reference(argument) {
        let parts = Vec::from_iter(reference.split(['/', '@']).take(2));
        return (parts.join("/"), argument.into());
    }
    let whole = std::path::absolute(argument).unwrap_or_else(|_| argument.into());
    let mut names = whole.ancestors().filter_map(|path| {
        let name = if has_extension(path, "onnx") { path.file_stem() } else { path.file_name() };
        Some(name?.to_string_lossy().into_owned())
    });
    let is_telling =
        |name: &String| name != "onnx" && name != "model" && !name.starts_with("model_");
    (names.find(is_telling).unwrap_or("model".into()), argument.into())
}

pub(crate) fn serve(args: &ServeArgs, out: &mut dyn Write) -> Result<(), CliError> {
    let models = Vec::from_iter(args.models.iter().map(|it| named(it)));
    let loader =
        super::loader_of(&Vec::from_iter(models.iter().map(|it| it.1.clone())), &args.settings)?;
    let stored = std::env::var_os("SERIGRAPH_API_KEY").filter(|_| !args.no_api_key);
    let settings = Settings {
        models,
        loader: args.context.into_iter().fold(loader, |it, tokens| it.context(tokens.get())),
        held_bytes: process::baseline_bytes(),
        address: (args.host, args.port).into(),
        api_key: args.api_key.clone().or(stored.map(|key| key.to_string_lossy().into())),
        is_open: args.no_api_key,
        hosts: args.allow_host.clone(),
        idle: Duration::from_secs(args.idle.get().into()),
        patience: Duration::from_secs(args.client_timeout.get().into()),
    };
    // It goes on serving if nobody reads this.
    let announce = |address, lines: &[String]| {
        let _ = writeln!(out, "{}\nserving  http://{address}", lines.join("\n"))
            .and_then(|()| out.flush());
    };
    Ok(serigraph_server::serve(settings, announce)?)
}
