//! Downloads from the Hugging Face hub, into the cache that its Python client `huggingface_hub`
//! uses, and by the same variables.
//!
//! All the files of one call come from one commit. A branch or a tag is looked up at each call, and
//! where the hub cannot answer, the commit that the cache last saw is used.

mod client;
mod download;
mod error;
mod reference;
mod retry;
mod settings;
mod store;
mod verify;

use std::path::PathBuf;
use std::sync::OnceLock;

use serigraph::onnx::Contents;
use url::Url;

use self::client::{Client, Listing};
use self::download::Download;
pub use self::error::{Fault, HubError};
pub use self::reference::Reference;
use self::retry::Retries;
pub use self::settings::Settings;
use self::store::Store;

/// A hub and its cache. Any number of threads and processes may use one cache at once.
pub struct Hub {
    settings: Settings,
    endpoint: Url,
    /// Made for the first request, since it reads the system's certificates.
    client: OnceLock<Client>,
    progress: Box<dyn Fn(u64, u64) + Send + Sync>,
}

impl Hub {
    /// The hub of [`Settings::from_env`].
    pub fn from_env() -> Result<Self, HubError> {
        Self::new(Settings::from_env()?)
    }

    /// The hub of `settings`. Nothing is asked of it yet.
    pub fn new(settings: Settings) -> Result<Self, HubError> {
        let endpoint = Url::parse(&settings.endpoint).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| HubError::Endpoint(settings.endpoint.clone()))?;
        Ok(Self { settings, endpoint, client: OnceLock::new(), progress: Box::new(|_, _| ()) })
    }

    /// Tells `callback` how many bytes of a file are there, and of how many, starting with 0.
    pub fn progress(self, callback: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Box::new(callback), ..self }
    }

    /// The file that `model` names, in the cache, with any external data beside it.
    pub fn model(&self, model: &Reference) -> Result<PathBuf, HubError> {
        if model.path.is_empty() {
            return Err(HubError::Reference(model.to_string()));
        }
        let commit = self.fetch(model, &[])?;
        Ok(Store::new(&self.settings, model).snapshot(&commit, model))
    }

    /// The `folder`, which may be a whole repository, in the cache. It then has the files of these
    /// `names`, of which there must be some, and the external data of those that are models.
    pub fn files(&self, folder: &Reference, names: &[&str]) -> Result<PathBuf, HubError> {
        let file = |name| folder.join(name).ok_or(HubError::Reference(format!("{folder}/{name}")));
        let files = names.iter().copied().map(file).collect::<Result<Vec<_>, _>>()?;
        let (first, others) = files.split_first().ok_or(HubError::Reference(folder.to_string()))?;
        let commit = self.fetch(first, others)?;
        Ok(Store::new(&self.settings, folder).snapshot(&commit, folder))
    }

    fn client(&self) -> &Client {
        self.client.get_or_init(|| Client::new(&self.endpoint, &self.settings))
    }

    /// Gives the commit whose snapshot has all the files.
    fn fetch(&self, first: &Reference, others: &[Reference]) -> Result<String, HubError> {
        let (store, files) =
            (Store::new(&self.settings, first), || [first].into_iter().chain(others));
        let cached = || {
            let commit = store.commit(first).ok_or_else(|| refusal(first, self.offline()))?;
            let lack = |file: &Reference| match store.is_absent(&commit, file) {
                true => Err(Fault::NoFile { commit: Some(commit.clone()) }),
                false => Err(self.offline()),
            };
            gather(files(), &commit, &store, lack).map(|()| commit)
        };
        if self.settings.offline {
            return cached();
        }
        if let Some(Ok(commit)) = first.is_pinned().then(cached) {
            return Ok(commit);
        }
        let listing = match self.describe(first, &store) {
            Ok(listing) => listing,
            Err(fault @ (Fault::NoRevision | Fault::NoFile { commit: Some(_) })) => {
                return Err(refusal(first, fault));
            }
            Err(fault) => {
                if let Ok(commit) = cached() {
                    tracing::warn!("using the cached copy of `hf:{first}`: {}", fault.cause());
                    return Ok(commit);
                }
                self.insist(first, &store, fault).map_err(|fault| refusal(first, fault))?
            }
        };

        let commit = &listing.commit;
        let pinned = |file: &Reference| Reference { revision: commit.clone(), ..file.clone() };
        let download = Download { hub: self, file: &pinned(first), listing: &listing };
        download.keep_in(&store).map_err(|fault| refusal(first, fault))?;
        gather(files(), commit, &store, |file| {
            let file = &pinned(file);
            let listing =
                self.describe(file, &store).or_else(|it| self.insist(file, &store, it))?;
            Download { hub: self, file, listing: &listing }.keep_in(&store)
        })?;
        // Only now, so that an update that fails leaves the older commit for use offline.
        store.set_commit(first, commit);
        Ok(listing.commit)
    }

    fn offline(&self) -> Fault {
        Fault::Offline(self.settings.cache.clone())
    }

    /// Asks once what `file` is.
    fn describe(&self, file: &Reference, store: &Store<'_>) -> Result<Listing, Fault> {
        match self.client().describe(file) {
            Ok(listing) if file.is_pinned() && listing.commit != file.revision => {
                Err(Fault::NotAHub("is of another commit than was asked for"))
            }
            Err(Fault::NoFile { commit: Some(commit) }) => {
                store.set_absent(&commit, file);
                Err(Fault::NoFile { commit: Some(commit) })
            }
            outcome => outcome,
        }
    }

    /// Asks again after a `fault`, for as long as that is worth it.
    fn insist(&self, file: &Reference, store: &Store<'_>, fault: Fault) -> Result<Listing, Fault> {
        let (mut retries, mut outcome) = (Retries::new(self.settings.first_wait), Err(fault));
        while let Err(fault) = outcome {
            retries.wait_after(fault)?;
            outcome = self.describe(file, store);
        }
        outcome
    }
}

/// Calls `supply` for each of `files`, and of their external data, that the snapshot lacks.
fn gather<'a>(
    files: impl Iterator<Item = &'a Reference>,
    commit: &str,
    store: &Store<'_>,
    supply: impl Fn(&Reference) -> Result<(), Fault>,
) -> Result<(), HubError> {
    let ensure = |file: &Reference| match store.snapshot(commit, file).is_file() {
        true => Ok(()),
        false => supply(file).map_err(|fault| refusal(file, fault)),
    };
    for file in files {
        ensure(file)?;
        // A file that is no model, or that names data outside its folder, is refused when it is opened.
        let contents = Contents::read(&store.snapshot(commit, file));
        let names = contents.iter().flat_map(|contents| &contents.data_files);
        names.filter_map(|name| file.parent().join(name)).try_for_each(|data| ensure(&data))?;
    }
    Ok(())
}

fn refusal(file: &Reference, fault: Fault) -> HubError {
    HubError::Download { reference: file.to_string(), fault }
}
