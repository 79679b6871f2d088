"""The functions as `atoll` exports them. `make docs` writes their signatures to `public.pyi`, for editors."""

from atoll import api
from atoll.api.signatures import with_options

train = with_options(api.train, api.TrainConfig)
rl = with_options(api.rl, api.RlConfig)
evaluate = with_options(api.evaluate, api.EvalConfig)
prepare_data = with_options(api.prepare_data, api.DataConfig)
generate = with_options(api.generate, api.GenerateConfig)
serve = with_options(api.serve, api.ServeConfig)
start_server = with_options(api.start_server, api.ServeConfig)
relay = with_options(api.relay, api.RelayConfig)
export = with_options(api.export, api.ExportConfig)
plan = with_options(api.plan, api.PlanConfig)
