"""Learn to balance Gymnasium's CartPole by proximal policy optimization (Schulman and others, 2017).

Choosing actions, estimating advantages and the training step are each compiled.
"""

import argparse

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import minigrad as mg
from minigrad import nn
from minigrad.distributions import Categorical

ENVS, HORIZON = 16, 64  # a rollout has this many steps of each environment
EPOCHS, MINIBATCHES = 10, 4
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.9, 0.2
SOLVED = 475  # the mean return over 100 episodes


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = network(2), network(1)

    def policy(self, states):
        return Categorical(logits=self.actor(states))

    def value(self, states):
        return self.critic(states)[..., 0]


def train(agent, rollouts, seed):
    """Gives the step at which each episode ended, and its return."""
    envs = gym.make_vec("CartPole-v1", ENVS)
    optimizer = mg.optim.Adam(agent.parameters(), lr=2e-3)
    schedule = mg.optim.lr_scheduler.PolynomialLR(optimizer, rollouts)
    act = mg.jit(lambda states: agent.policy(states).sample())

    @mg.jit
    @mg.no_grad()
    def assess(states, actions, rewards, nexts, fell, ended):
        def back(later, now):  # generalized advantage estimation
            error, is_last = now
            advantage = error + DISCOUNT * TRACE_DECAY * mg.where(is_last, 0, later)
            return advantage, advantage

        values = agent.value(states)
        errors = rewards + DISCOUNT * mg.where(fell, 0, agent.value(nexts)) - values
        _, advantages = mg.scan(back, mg.zeros(ENVS), (errors, ended), reverse=True)
        return agent.policy(states).log_prob(actions), advantages, advantages + values

    @mg.jit
    def step(picks, *rollout):
        states, actions, before, advantages, returns = (x[picks // ENVS, picks % ENVS] for x in rollout)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = (agent.policy(states).log_prob(actions) - before).exp()
        gain = mg.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages).mean()
        optimizer.zero_grad()
        (((agent.value(states) - returns) ** 2).mean() - gain).backward()
        optimizer.step()

    (state, _), scores, episodes = envs.reset(seed=seed), np.zeros(ENVS), []
    for rollout in (progress := trange(rollouts, desc="Training", unit="rollout")):
        rows = []
        for time in range(rollout * HORIZON, (rollout + 1) * HORIZON):
            action = act(state).numpy()
            following, reward, fell, timed_out, _ = envs.step(action)
            rows.append((state, action, reward.astype(np.float32), following, fell, ended := fell | timed_out))
            state, scores = following, scores + reward
            episodes += [((time + 1) * ENVS, score) for score in scores[ended]]
            scores[ended] = 0
        states, actions, rewards, *rest = (mg.tensor(np.stack(column)) for column in zip(*rows))
        estimates = assess(states, actions, rewards, *rest)
        real = np.flatnonzero(rewards.numpy())  # the step after an episode only resets it, and has no reward
        for picks in real[mg.random.randint(len(real), size=(EPOCHS * MINIBATCHES, ENVS * HORIZON // MINIBATCHES))]:
            step(mg.tensor(picks), states, actions, *estimates)
        schedule.step()
        progress.set_postfix(mean_return=f"{np.mean([score for _, score in episodes[-20:]]):.0f}", refresh=False)
    return np.array(episodes).T


def evaluate(agent, seed, episodes=100):
    """The mean return of new episodes, with the policy's own draws as actions."""
    envs, act = gym.make_vec("CartPole-v1", episodes), mg.jit(lambda states: agent.policy(states).sample())
    (state, _), scores, running = envs.reset(seed=seed), np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        state, reward, fell, timed_out, _ = envs.step(act(state).numpy())
        scores += reward * running
        running &= ~(fell | timed_out)
    return scores.mean()


def plot(steps, returns, file):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, window = figure.subplots(), min(20, len(returns))
    axes.plot(steps, returns, ".", color="0.7", markersize=4, label="Episode")
    axes.plot(steps[window - 1 :], np.convolve(returns, np.ones(window) / window, "valid"), label=f"Mean of {window}")
    axes.axhline(SOLVED, color="0.3", linestyle="--", linewidth=1, label="Solved")
    axes.set(title="PPO on CartPole", xlabel="Steps of the environments", ylabel="Return")
    axes.legend(loc="lower right")
    figure.savefig(file, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=100, help=f"rounds of {ENVS * HORIZON} steps and training")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights, actions and environments")
    parser.add_argument("--plot", default="ppo.png", help="where to save the picture")
    args = parser.parse_args()
    if args.rollouts < 1 or args.seed < 0:
        parser.error("--rollouts must be at least 1, and --seed at least 0")

    mg.random.seed(args.seed)
    steps, returns = train(agent := Agent(), args.rollouts, args.seed)
    score = evaluate(agent, args.seed + 1)
    print(f"Mean return of 100 new episodes: {score:.1f} ({'solved' if score >= SOLVED else f'{SOLVED} is solved'})")
    try:
        plot(steps, returns, args.plot)
    except (OSError, ValueError) as cause:
        raise SystemExit(f"Cannot save the picture: {cause}") from None
    print(f"Saved the picture to {args.plot}")


if __name__ == "__main__":
    main()
