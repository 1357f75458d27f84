prefix = get_option('prefix')
bindir = prefix / get_option('bindir')

# mount(8) looks for its helpers in /sbin alone. Any other prefix is left self-contained.
helper_dir = prefix in ['/usr', '/usr/local'] ? '/sbin' : prefix / get_option('sbindir')
foreach helper : ['mount.redfuse', 'mount.fuse.redfuse']
  meson.add_install_script(
    'sh', '-c', 'mkdir -p "$DESTDIR$1" && ln -sfn "$2" "$DESTDIR$1/$3"',
    'sh', helper_dir, bindir / 'redfs', helper,
  )
endforeach

foreach unit : ['redfs-meta.service', 'redfs-store.service']
  configure_file(
    input: unit + '.in',
    output: unit,
    configuration: {'bindir': bindir},
    install_dir: 'lib/systemd/system',
  )
endforeach

foreach page : ['redfs.8', 'mount.redfuse.8']
  custom_target(
    output: page,
    command: [redfs, 'generate', page],
    capture: true,
    install: true,
    install_dir: get_option('mandir') / 'man8',
  )
endforeach

custom_target(
  'completion',
  output: 'redfs',
  command: [redfs, 'generate', 'completion'],
  capture: true,
  install: true,
  install_dir: get_option('datadir') / 'bash-completion/completions',
)

install_data('alerts.yml', 'dashboard.json', install_dir: get_option('datadir') / 'redfs')
foreach folder : ['docs', 'examples']
  install_subdir(
    '..' / folder,
    strip_directory: true,
    exclude_directories: ['__pycache__'],
    install_dir: get_option('datadir') / 'doc/redfs' / (folder == 'docs' ? '' : folder),
  )
endforeach
