import jaxrl
from jaxrl.agents.ppo import PPOConfig

config = jaxrl.Config(env="CartPole-v1", agent=PPOConfig(), total_steps=50_000, run_dir="runs/api")
run = jaxrl.train(config)
print(jaxrl.evaluate(run.run_dir, episodes=10).mean_return)

jaxrl.train(config, callbacks=[lambda progress: (progress.mean_return or 0) > 400])

import gymnasium

policy, env = jaxrl.load("runs/api"), gymnasium.make("CartPole-v1")
obs, over = env.reset()[0], False
while not over:
    obs, reward, terminated, truncated, _ = env.step(policy(obs))
    over = terminated or truncated

episodes = jaxrl.rollout("runs/api", episodes=5)
baseline = jaxrl.rollout(lambda obs: int(obs[2] > 0), "CartPole-v1", episodes=5, flatten=True)

study = jaxrl.load_study("runs/api", window=20)
steps, mean, low, high = study.mean_curves["custom"]["CartPole-v1"]
