"""The WGAN-GP step as each back end has it written without kgrad, inside the same `fit`."""

import keras
from keras import ops

BACKEND, NOISE, CRITIC_STEPS = keras.config.backend(), 64, 2


class Shared:
    """What does not depend on the back end."""

    def assemble(self, generator, critic):
        self.generator, self.critic = generator, critic
        self.seed = keras.random.SeedGenerator(0)

    def generate(self, real):
        return self.generator(keras.random.normal((ops.shape(real)[0], NOISE), seed=self.seed))

    def fakes_and_between(self, real):
        fake = self.generate(real)
        shape = (ops.shape(real)[0], *[1] * (len(real.shape) - 1))
        share = keras.random.uniform(shape, seed=self.seed)
        return fake, share * real + (1 - share) * fake

    def gap(self, real, fake):
        return ops.mean(self.critic(real)) - ops.mean(self.critic(fake))


def adam():
    return keras.optimizers.Adam(1e-4, 0.5, 0.9, epsilon=1e-3)


def penalty(slopes):
    norms = ops.sqrt(ops.sum(ops.square(slopes), axis=tuple(range(1, len(slopes.shape)))))
    return 10 * ops.mean(ops.square(norms - 1))


class NativeGAN(Shared, keras.Model):
    def __init__(self, generator, critic):
        super().__init__()
        self.assemble(generator, critic)
        self.of_critic, self.of_generator = adam(), adam()
        self.of_critic.build(critic.trainable_weights)
        self.of_generator.build(generator.trainable_weights)
        # As attributes of the model, the optimizers' variables are carried by JAX's `fit`.
        self.optimizer_state = self.of_critic.variables + self.of_generator.variables
        self.mean_gap = keras.metrics.Mean(name="gap")
        self.built = True

    def call(self, inputs):
        return inputs

    def train_step(self, *arguments):
        return getattr(self, f"{BACKEND}_step")(*arguments)

    def logs(self, gap, real):
        self.mean_gap.update_state(gap, ops.shape(real)[0])
        return {"gap": self.mean_gap.result()}

    def tensorflow_step(self, real):
        import tensorflow as tf

        for _ in range(CRITIC_STEPS):
            fake, between = self.fakes_and_between(real)
            with tf.GradientTape() as tape:
                with tf.GradientTape() as inner:
                    inner.watch(between)
                    scores = self.critic(between)
                gap = self.gap(real, fake)
                loss = penalty(inner.gradient(scores, between)) - gap
            self.of_critic.apply(tape.gradient(loss, self.critic.trainable_weights))
        with tf.GradientTape() as tape:
            loss = -ops.mean(self.critic(self.generate(real)))
        self.of_generator.apply(tape.gradient(loss, self.generator.trainable_weights))
        return self.logs(gap, real)

    def torch_step(self, real):
        import torch

        def descend(optimizer, loss, net):
            gradients = torch.autograd.grad(loss, [each.value for each in net.trainable_weights])
            with torch.no_grad():
                optimizer.apply(gradients)

        for _ in range(CRITIC_STEPS):
            with torch.no_grad():
                fake, between = self.fakes_and_between(real)
            scores = self.critic(between.requires_grad_())
            (slopes,) = torch.autograd.grad(scores.sum(), between, create_graph=True)
            gap = self.gap(real, fake)
            descend(self.of_critic, penalty(slopes) - gap, self.critic)
        descend(self.of_generator, -ops.mean(self.critic(self.generate(real))), self.generator)
        return self.logs(gap.detach(), real)

    def jax_step(self, state, real):
        import jax

        groups = [self.trainable_variables, self.non_trainable_variables]
        groups += [self.optimizer.variables, self.metrics_variables]

        def critic_loss(values, fake, between):
            def critic(x):
                return self.critic.stateless_call(values, [], x)[0]

            gap = critic(real).mean() - critic(fake).mean()
            return penalty(jax.grad(lambda x: critic(x).sum())(between)) - gap, gap

        def generator_loss(values, noise, of_critic):
            fake = self.generator.stateless_call(values, [], noise)[0]
            return -self.critic.stateless_call(of_critic, [], fake)[0].mean()

        def values_of(net):
            return [weight.value for weight in net.trainable_weights]

        with keras.StatelessScope(list(zip(sum(groups, []), sum(map(list, state), [])))):
            for _ in range(CRITIC_STEPS):
                arguments = values_of(self.critic), *self.fakes_and_between(real)
                gradients, gap = jax.grad(critic_loss, has_aux=True)(*arguments)
                self.of_critic.apply(gradients)
            noise = keras.random.normal((len(real), NOISE), seed=self.seed)
            arguments = values_of(self.generator), noise, values_of(self.critic)
            self.of_generator.apply(jax.grad(generator_loss)(*arguments))
            return self.logs(gap, real), tuple([v.value for v in group] for group in groups)
