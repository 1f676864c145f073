def page(package, outcomes):
    return ""
