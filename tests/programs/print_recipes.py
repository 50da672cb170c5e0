from pl_train.config.files import recipes

print(recipes())
