//! A batch whose padding is skipped: its rows are in bins, which are then the rows that the planner sees.

use serigraph_core::TensorInfo;
use serigraph_onnx::Given;
use serigraph_runtime::Error;
use serigraph_runtime::bins::{Binned, Bins, Masked, Sizing};
use serigraph_runtime::input::Values;
use serigraph_sharding::internal::{InputRole, TABLES};

use super::Trainer;
use super::batch::{Batch, Column, Packing};

/// Batches differ in their tokens, and each size of bin has a plan.
const TOKEN_STEP: usize = 32;

impl Trainer {
    /// Gives `work` the `batch` in bins if the options name a mask, and else as it is.
    pub(super) fn binned<T>(
        &mut self,
        batch: &Batch<'_>,
        work: impl FnOnce(&mut Self, &Batch<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let options = &self.config.options;
        let infos = self.model.inputs().iter().zip(batch.columns.iter().map(|it| it.given.info()));
        let mask = Some(options.padding_mask()).filter(|name| !name.is_empty());
        let Some(masked) =
            mask.map(|name| Masked::new(name, infos, options)).transpose()?.flatten()
        else {
            return work(self, batch);
        };
        // Two lanes, or each of the user's parts, get equal work. The count of threads must not change a sum.
        let parts =
            options.accumulation_factor().saturating_mul(options.effective_replication_factor());
        let sizing = Sizing { multiple: parts.max(2), step: TOKEN_STEP, longest_rows: 1 };
        let mask = &batch.columns[masked.mask];
        let values = matches!(mask.given, Given::Values(_)).then(|| mask.bytes());
        let mut bins = Bins::new(0..batch.rows, mask.given.info(), values, sizing);
        if values.is_none() {
            bins.enlarge(sizing);
        }
        let mut roles = masked.roles.to_vec();
        roles.resize(batch.columns.len(), InputRole::Rows);
        let inputs = batch.columns.iter().map(|it| {
            let (values, size) = (Values::Memory(it.bytes()), it.given.info().bytes() / batch.rows);
            Binned::Input { bins: &bins, name: &it.name, values, size }
        });
        let sources = Vec::from_iter(
            inputs.chain((0..TABLES.len()).map(|table| Binned::Table(&bins, table))),
        );
        let names = batch.columns.iter().map(|it| it.name.clone()).chain(TABLES.map(Into::into));
        let column = |(at, (name, info)): (usize, (_, TensorInfo))| match roles.get(at) {
            Some(InputRole::Common) => batch.columns[at].clone(),
            _ => Column {
                name,
                given: Given::Shape(info),
                axis: Some(0),
                source: Some(&sources[at]),
            },
        };
        let infos = bins.infos(batch.columns.iter().map(|it| it.given.info()), &roles)?;
        let columns = names.zip(infos).enumerate().map(column).collect();
        let packing = Some(Packing { padded: batch, bins: &bins, roles });
        work(self, &Batch { columns, inputs: batch.inputs, rows: bins.shape.bins, packing })
    }
}
