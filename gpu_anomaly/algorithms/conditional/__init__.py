"""Score each row conditionally on its group or on its keys, such as a customer or a card.

A large group gets a separate fit. The others get profiles, which are fitted jointly to a sample of
distinct rows. `fit_shrunken_gaussians` gives each group a Gaussian, and `fit_group_mixtures`
bisects it where that increases the marginal likelihood. `GroupLevelFrequencies` holds its
frequencies of each category's levels, with a prior weight chosen by leave-one-out likelihood.
"""
