"""PPO learns CartPole, once in eager PyTorch and once with two decorators, and prints the speed of both.

python -m examples.ppo
"""

import time

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import fastexec

ROLLOUT, BATCH, EPOCHS = 512, 64, 10
DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def advantages_of(rewards, values, ended):
    """Generalized advantage estimation. `values` has one more item, for the state after the rollout."""
    advantages, running = np.zeros(len(rewards), dtype=np.float32), 0.0
    for t in reversed(range(len(rewards))):
        goes_on = DISCOUNT * (not ended[t])
        running = rewards[t] + goes_on * (values[t + 1] + TRACE_DECAY * running) - values[t]
        advantages[t] = running
    return advantages


def train(jit, rollouts):
    """Returns the length of each episode, and the seconds that each rollout and its updates took."""
    torch.manual_seed(0)
    actor, critic = network(2), network(1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=1e-3, eps=1e-5)

    @jit
    @torch.no_grad()
    def act(observation):
        x = torch.as_tensor(observation)
        policy = Categorical(logits=actor(x))
        action = policy.sample()
        return action.item(), policy.log_prob(action).item(), critic(x).item()

    @jit
    def update(rollout, rows):
        observations, actions, old_log_probs, advantages, returns = (each[rows] for each in rollout)
        policy = Categorical(logits=actor(observations))
        ratio = (policy.log_prob(actions) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        surrogate = torch.min(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
        loss = 0.5 * F.mse_loss(critic(observations).flatten(), returns) - surrogate
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()

    # The environment has side effects, so it stays outside the jitted functions.
    environment = gymnasium.make("CartPole-v1")
    observation, _ = environment.reset(seed=0)
    lengths, seconds = [0], []
    for turn in range(rollouts):
        started, steps = time.perf_counter(), []
        for _ in range(ROLLOUT):
            action, log_prob, value = act(observation)
            following, reward, fell, timed_out, _ = environment.step(action)
            reward += DISCOUNT * value * timed_out
            steps.append((observation, action, log_prob, value, reward, fell or timed_out))
            observation, lengths[-1] = following, lengths[-1] + 1
            if fell or timed_out:
                observation, _ = environment.reset()
                lengths.append(0)
        observations, actions, log_probs, values, rewards, ended = zip(*steps, strict=True)
        advantages = torch.from_numpy(advantages_of(rewards, [*values, act(observation)[2]], ended))
        tensors = torch.from_numpy(np.stack(observations)), torch.tensor(actions), torch.tensor(log_probs)
        rollout = (*tensors, advantages, advantages + torch.tensor(values))
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - turn / rollouts)
        for _ in range(EPOCHS):
            for rows in torch.randperm(ROLLOUT).split(BATCH):
                update(rollout, rows)
        seconds.append(time.perf_counter() - started)
    return lengths[:-1], seconds


def report(name, lengths, seconds):
    speed = ROLLOUT * len(seconds[1:]) / sum(seconds[1:])
    print(f"{name}: episodes grew from {np.mean(lengths[:10]):.0f} to {np.mean(lengths[-10:]):.0f} steps;", end=" ")
    print(f"{speed:.0f} steps a second, after a first rollout of {seconds[0]:.1f} s")
    return speed


def main(rollouts=40):
    torch.set_num_threads(1)
    eager = report("eager", *train(lambda function: function, rollouts))
    jitted = report("fastexec", *train(fastexec.jit(compile=True, strict=True), rollouts))
    print(f"{jitted / eager:.1f} times eager's speed, the environment included")


if __name__ == "__main__":
    main()
