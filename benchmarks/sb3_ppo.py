"""Stable-Baselines3's side of `benchmarks.robots`: takes a shape as JSON, and writes metrics.jsonl."""

import json
import sys
from statistics import fmean

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env


def main() -> None:
    shape = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    options = {"n_steps": shape["steps"], "batch_size": shape["mini_batch"], "n_epochs": shape["epochs"]}
    environments = make_vec_env("CartPole-v1", shape["envs"], seed=0)
    model = PPO("MlpPolicy", environments, shape["learning_rate"], **options, seed=0, device="cpu")
    for _ in range(shape["updates"]):
        model.learn(steps := shape["envs"] * shape["steps"], reset_num_timesteps=False)
        row = {"environment_steps": steps, "reward_mean": fmean(episode["r"] for episode in model.ep_info_buffer)}
        with open("metrics.jsonl", "a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
