"""PPO learns CartPole, once in eager PyTorch and once with one decorator, and prints the speed of both.

The decorator covers a whole iteration: the rollout with its environment, the advantages and all minibatch updates.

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


class Agent:
    def __init__(self):
        self.actor, self.critic = network(2), network(1)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, lr=1e-3, eps=1e-5)
        self.environment = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"), 10_000)
        self.observation, _ = self.environment.reset(seed=0)

    def iteration(self):
        rollout = self.roll_out()
        for _ in range(EPOCHS):
            for rows in torch.randperm(ROLLOUT).split(BATCH):
                self.update(*(each[rows] for each in rollout))

    @torch.no_grad()
    def roll_out(self):
        observations, actions = torch.zeros(ROLLOUT, 4), torch.zeros(ROLLOUT, dtype=torch.long)
        log_probs, values, rewards, discounts, advantages = (torch.zeros(ROLLOUT) for _ in range(5))
        for t in range(ROLLOUT):
            observations[t] = observation = torch.as_tensor(self.observation)
            policy = Categorical(logits=self.actor(observation))
            actions[t] = action = policy.sample()
            log_probs[t], values[t] = policy.log_prob(action), self.critic(observation)[0]
            self.observation, reward, fell, timed_out, _ = self.environment.step(action.item())
            rewards[t] = reward + DISCOUNT * values[t] * timed_out
            discounts[t] = 0.0 if fell or timed_out else DISCOUNT
            if fell or timed_out:
                self.observation, _ = self.environment.reset()
        running, following = torch.zeros(()), self.critic(torch.as_tensor(self.observation))[0]
        for t in reversed(range(ROLLOUT)):
            running = rewards[t] + discounts[t] * (following + TRACE_DECAY * running) - values[t]
            advantages[t], following = running, values[t].clone()
        return observations, actions, log_probs, advantages, advantages + values

    def update(self, observations, actions, old_log_probs, advantages, returns):
        policy = Categorical(logits=self.actor(observations))
        ratio = (policy.log_prob(actions) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        surrogate = torch.min(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
        loss = 0.5 * F.mse_loss(self.critic(observations).flatten(), returns) - surrogate
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 0.5)
        self.optimizer.step()


def train(jit, iterations):
    """Returns the length of each episode, and the seconds that each iteration took."""
    torch.manual_seed(0)
    agent, seconds = Agent(), []
    iteration = jit(agent.iteration)
    for turn in range(iterations):
        agent.optimizer.param_groups[0]["lr"] = 1e-3 * (1 - turn / iterations)
        started = time.perf_counter()
        iteration()
        seconds.append(time.perf_counter() - started)
    return list(agent.environment.length_queue), seconds


def report(name, lengths, seconds):
    speed = ROLLOUT * len(seconds[1:]) / sum(seconds[1:])
    print(f"{name}: episodes grew from {np.mean(lengths[:10]):.0f} to {np.mean(lengths[-10:]):.0f} steps;", end=" ")
    print(f"{speed:.0f} steps a second, after a first iteration of {seconds[0]:.1f} s")
    return speed


def main(iterations=40):
    torch.set_num_threads(1)
    eager = report("eager", *train(lambda function: function, iterations))
    jitted = report("fastexec", *train(fastexec.jit(compile=True), iterations))
    print(f"{jitted / eager:.1f} times eager's speed, the environment included")


if __name__ == "__main__":
    main()
