"""Steps that run other people's libraries, and what surrounds a step: sampling, logging, an environment.

The format is that of jobs.py. Where sizes change from call to call, ``args`` is a ``Changing``: the first call's
arguments, with every call's under ``.calls``. The packages are in the `libraries` extra.
"""

import io

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.jobs import mlp, tensors_of


class Changing(tuple):
    def __new__(cls, calls):
        first = super().__new__(cls, calls[0])
        first.calls = calls
        return first


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def training(model, loss_of, args, lr=1e-3):
    """The usual job: one step of Adam on ``loss_of(*args)``."""
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)

    def step(*batch):
        return descend(optimizer, loss_of(*batch))

    return step, args, tensors_of(model, optimizer)


def classifier():
    model = mlp(16, 64, 4)
    return model, torch.optim.Adam(model.parameters()), (torch.randn(32, 16), torch.randint(4, (32,)))


def baselines_agent(name, environment, **options):
    import stable_baselines3
    from stable_baselines3.common.logger import Logger

    agent = getattr(stable_baselines3, name)("MlpPolicy", environment, seed=int(torch.randint(99, ())), **options)
    agent.set_logger(Logger(None, []))
    return agent.learn(128)


def sb3_sac_train():
    agent = baselines_agent("SAC", "Pendulum-v1", learning_starts=999, policy_kwargs={"net_arch": [64, 64]})
    return agent.train, (1, 64), tensors_of(agent.policy)


def sb3_ppo_train():
    agent = baselines_agent("PPO", "CartPole-v1", n_steps=128, n_epochs=1)
    return agent.train, (), tensors_of(agent.policy)


def torchrl_dqn():
    from tensordict import TensorDict
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, SoftUpdate

    objective = DQNLoss(
        QValueActor(mlp(4, 64, 2), in_keys=["observation"], action_space="one-hot"), action_space="one-hot"
    )
    optimizer, targets = torch.optim.Adam(objective.parameters()), SoftUpdate(objective, eps=0.99)

    def step(batch):
        loss = descend(optimizer, objective(batch)["loss"])
        targets.step()
        return loss

    done = torch.zeros(32, 1, dtype=torch.bool)
    following = {"observation": torch.randn(32, 4), "reward": torch.randn(32, 1), "done": done, "terminated": done}
    batch = TensorDict(
        observation=torch.randn(32, 4), action=F.one_hot(torch.randint(2, (32,))), next=following, batch_size=[32]
    )
    return step, (batch,), lambda: [each.detach() for each in objective.parameters()]


def gym_step():
    import gymnasium

    policy, environment = mlp(4, 64, 64, 2), gymnasium.make("CartPole-v1")
    seen = [environment.reset(seed=0)[0]]

    def step():
        with torch.no_grad():
            action = torch.distributions.Categorical(logits=policy(torch.from_numpy(seen[0]))).sample().item()
        seen[0], reward, over, cut, _ = environment.step(action)
        if over or cut:
            seen[0] = environment.reset()[0]
        return seen[0], reward

    return step, (), list


def lightning_fit():
    """One epoch of 16 batches. The function to jit is the module's ``training_step``: see ``step.inner``."""
    import pytorch_lightning as lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = mlp(16, 64, 4)

        def training_step(self, batch, index):
            loss = F.cross_entropy(self.network(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, batches = Model(), [(torch.randn(32, 16), torch.randint(4, (32,))) for _ in range(16)]
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(max_epochs=0, **quiet)

    def step():
        trainer.fit_loop.max_epochs += 1
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
        return trainer.callback_metrics["loss"]

    step.inner = model, "training_step"
    return step, (), tensors_of(model)


def pyro_regression():
    import pyro
    import pyro.distributions as dist

    def model(x, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ weights, noise), obs=y)

    pyro.clear_param_store()
    return model, (torch.randn(50, 3), torch.randn(50))


def pyro_svi():
    import pyro
    from pyro.infer import SVI, Trace_ELBO, autoguide

    model, data = pyro_regression()
    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    svi.step(*data)
    return svi.step, data, tensors_of(guide)


def gpytorch_fit():
    import gpytorch

    class Process(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x = torch.rand(40)
    y = (6 * x).sin() + 0.1 * torch.randn(40)
    model = Process(x, y)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return training(model, lambda: -evidence(model(x), y), (), lr=0.01)


def graph_job(layer, sizes):
    import torch_geometric
    from torch_geometric.data import Data

    make = getattr(torch_geometric.nn, layer)
    layers = nn.ModuleList([make(8, 16), make(16, 3)])

    def loss_of(graph):
        hidden = F.dropout(layers[0](graph.x, graph.edge_index).relu(), 0.2)
        return F.cross_entropy(layers[1](hidden, graph.edge_index), graph.y)

    graphs = [Data(torch.randn(n, 8), torch.randint(n, (2, 3 * n + n % 5)), y=torch.randint(3, (n,))) for n in sizes]
    return training(layers, loss_of, Changing([(graph,) for graph in graphs]))


def pyg_gcn():
    return graph_job("GCNConv", range(20, 44, 2))


class Field(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.network = mlp(2, 32, 2)

    def forward(self, t, y):
        return self.network(y)

    f = forward

    def g(self, t, y):
        return 0.1 * y.sigmoid()


def ode_job(solver, **options):
    import torchdiffeq

    field, times, solve = Field(), torch.linspace(0, 1, 6), getattr(torchdiffeq, solver)
    args = torch.randn(16, 2), torch.randn(6, 16, 2)
    return training(field, lambda start, path: (solve(field, start, times, **options) - path).abs().mean(), args)


def ode_dopri5():
    return ode_job("odeint", rtol=1e-4, atol=1e-5)


def sequence_job(body, lengths=range(8, 32, 2), run=lambda body, x: body(x)[0]):
    model = nn.ModuleList([nn.Embedding(50, 32), body, nn.Linear(32, 50)])

    def loss_of(tokens):
        logits = model[2](run(body, model[0](tokens[:, :-1])))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return training(model, loss_of, Changing([(torch.randint(50, (4, n)),) for n in lengths]))


def lstm_lengths():
    return sequence_job(nn.LSTM(32, 32, batch_first=True))


def stft_mask():
    model, window = mlp(33, 33), torch.hann_window(64)

    def loss_of(noisy, clean):
        spectrum = torch.stft(noisy, 64, window=window, return_complex=True)
        mask = model(spectrum.abs().log1p().mT).mT.sigmoid()
        return F.mse_loss(torch.istft(spectrum * mask, 64, window=window, length=512), clean)

    return training(model, loss_of, (torch.randn(2, 512), torch.randn(2, 512)))


def fourier_layer():
    model = nn.ParameterList([torch.randn(8, 8, 6, dtype=torch.cfloat) / 8])

    def loss_of(x, y):
        modes = torch.einsum("bim,iom->bom", torch.fft.rfft(x)[..., :6], model[0])
        return F.mse_loss(torch.fft.irfft(modes, n=32), y)

    return training(model, loss_of, (torch.randn(4, 8, 32), torch.randn(4, 8, 32)))


def reporting(report):
    model, optimizer, args = classifier()
    count = 0

    def step(x, y):
        nonlocal count
        loss = descend(optimizer, F.cross_entropy(model(x), y))
        count += 1
        report(count, loss)
        return loss

    return step, args, tensors_of(model, optimizer)


def print_sometimes():
    sink = io.StringIO()
    return reporting(lambda count, loss: count % 10 or print(f"{count}: {loss:.3f}", file=sink))


def list_counter():
    steps = [0]

    def report(count, loss):
        steps[0] += 1

    return reporting(report)


def tqdm_bar():
    import tqdm

    bar = tqdm.tqdm(file=io.StringIO())
    return reporting(lambda count, loss: bar.update())


def loader_epoch():
    """The whole loop: one epoch of a shuffling DataLoader."""
    model, optimizer, _ = classifier()
    rows = torch.utils.data.TensorDataset(torch.randn(128, 16), torch.randint(4, (128,)))
    loader = torch.utils.data.DataLoader(rows, batch_size=32, shuffle=True)
    return lambda: sum(descend(optimizer, F.cross_entropy(model(x), y)) for x, y in loader), (), tensors_of(model)


JOBS = [
    sb3_sac_train, sb3_ppo_train, torchrl_dqn, gym_step, lightning_fit, pyro_svi, gpytorch_fit, pyg_gcn, ode_dopri5,
    lstm_lengths, stft_mask, fourier_layer, print_sometimes, list_counter, tqdm_bar, loader_epoch,
]  # fmt: skip
